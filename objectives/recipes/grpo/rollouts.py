"""Two ways to collect answers, behind one interface: in turn with training, or a step behind it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.refill import refill
from objectives.recipes.grpo.task import check_digest, digest
from objectives.recipes.run import Run, choose_device
from objectives.recipes.run.errors import note
from objectives_envs.text import Example
from objectives_envs.text.rewards import Rewards


class Rollouts:
    """Samples each batch when it is asked for, with the live weights."""

    def __init__(self, model: LanguageModel, examples: Sequence[Example], reward: Rewards, run: Run) -> None:
        config = model.config
        self._model, self._run, self._data = model, run, digest(examples)
        self.env = model.env(
            examples,
            reward,
            reward_weights=config.reward_weights,
            prompts_per_batch=config.prompts_per_step,
            group_size=config.group_size,
            mask_overlong=config.mask_overlong,
            seed=config.seed,
            rank=run.rank,
            world_size=run.world_size,
        )

    def collect(self, step: int) -> TensorDictBase:
        """The batch for `step`. Its `policy_version` is the number of steps that its sampler had trained."""
        return self._finish(self._sample(step, version=step), step)

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict(), "data": self._data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_digest(self._model.config, state, self._data)
        self.env.load_state_dict(state["env"])

    def close(self) -> None:
        """Wait for any sampling that is under way."""

    def _sample(self, step: int, version: int, attempt: int = 0) -> TensorDictBase:
        # With a seed for each step, a resumed run draws what the unbroken one would have drawn.
        seed = int(np.random.SeedSequence([self._run.seed, step]).generate_state(attempt + 1)[attempt])
        sampler = self._model.sampler(generator=torch.Generator(self._model.device).manual_seed(seed))
        batch = self._model.answer(sampler, self.env.reset())
        return batch.set("policy_version", torch.full_like(batch["group_id"], version))

    def _finish(self, sampled: TensorDictBase, step: int) -> TensorDictBase:
        """Reward the answers, and refill the batch."""
        config, self.env.trainer_state.global_step = self._model.config, step
        batch = sampled if "next" in sampled else self.env.step(sampled)  # older checkpoints hold rewards
        if step == 0 and self._run.is_main and config.teacher is None:
            self._warn_of_equal_rewards(batch)
        if config.refill:
            more = (self.env.step(self._sample(step, step, n + 1)) for n in range(config.refill_tries))
            batch = refill(batch, more, config.group_size, self._run.process_group)
        return batch.to(self._run.device)

    def _warn_of_equal_rewards(self, batch: TensorDictBase) -> None:
        rewards = batch["next", "reward"][batch["next", "rewarded"]].unique().tolist()
        if len(rewards) <= 1:
            example, completion = (
                self.env.examples[int(batch["example_id"][0])],
                self.env.completions(batch)[0],
            )
            note(
                f"warning: every reward of the first batch is {rewards[0] if rewards else None}. "
                "Check the reward and --max-new-tokens against this sample.\n"
                f"  prompt: {_shortened(example.prompt)}\n  completion: {_shortened(completion)}\n"
                f"  answer: {_shortened(example.answer)}"
            )


class LaggingRollouts(Rollouts):
    """Samples the next batch in a thread, with a copy of the model, while the caller trains on this one.

    Rewards run in the caller's thread, where Ctrl-C and a reward's own alarms reach them.
    """

    def __init__(self, model: LanguageModel, examples: Sequence[Example], reward: Rewards, run: Run) -> None:
        device = choose_device(model.config.sampler_device or str(model.device))
        super().__init__(LanguageModel(model.config, device), examples, reward, run)
        self._trained, self._thread = model, ThreadPoolExecutor(max_workers=1)
        self._next: Future[TensorDictBase] | None = None

    def collect(self, step: int) -> TensorDictBase:
        ready = None if self._next is None else self._next.result()
        self._model.weights.load_state_dict(self._trained.weights.state_dict())  # while the thread is idle
        batch = self._finish(self._sample(step, version=step) if ready is None else ready, step)
        is_last = step + 1 == self._model.config.steps
        self._next = None if is_last else self._thread.submit(self._sample, step + 1, version=step)
        return batch

    def state_dict(self) -> dict[str, Any]:
        # The weights that sample the next batch are in no checkpoint, so the batch itself is saved.
        waiting = None if self._next is None else self._next.result().cpu().to_dict()
        return {**super().state_dict(), "next": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["next"] is not None:
            self._next = Future()
            self._next.set_result(TensorDict(state["next"], self.env.batch_size, device=self.env.device))

    def close(self) -> None:
        self._thread.shutdown()


def open_rollouts(model: LanguageModel, examples: Sequence[Example], reward: Rewards, run: Run) -> Rollouts:
    """The way of collecting that ``--collector`` names."""
    return (Rollouts if model.config.collector == "sync" else LaggingRollouts)(model, examples, reward, run)


def _shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"
