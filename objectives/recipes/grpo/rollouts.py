"""Two ways to collect answers, behind one interface: in turn with training, or a step behind it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.run import Run, choose_device
from objectives_envs.text import Example, Reward


class Rollouts:
    """Samples each batch when it is asked for, with the live weights."""

    def __init__(self, model: LanguageModel, examples: Sequence[Example], reward: Reward, run: Run) -> None:
        config = model.config
        self._model, self._run = model, run
        self.env = model.env(
            examples,
            reward,
            prompts_per_batch=config.prompts_per_step,
            group_size=config.group_size,
            mask_overlong=config.mask_overlong,
            seed=config.seed,
            rank=run.rank,
            world_size=run.world_size,
        )

    def collect(self, step: int) -> TensorDictBase:
        """The batch for `step`. Its `policy_version` is the number of steps that its sampler had trained."""
        return self._judge(self._sample(step, version=step))

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])

    def close(self) -> None:
        """Wait for any sampling that is under way."""

    def _sample(self, step: int, version: int) -> TensorDictBase:
        # With a seed for each step, a resumed run draws what the unbroken one would have drawn.
        seed = int(np.random.SeedSequence([self._run.seed, step]).generate_state(1)[0])
        sampler = self._model.sampler(generator=torch.Generator(self._model.device).manual_seed(seed))
        batch = self._model.answer(sampler, self.env.reset())
        return batch.set("policy_version", torch.full_like(batch["group_id"], version))

    def _judge(self, batch: TensorDictBase) -> TensorDictBase:
        # A batch from an older checkpoint has its rewards.
        return (batch if "next" in batch else self.env.step(batch)).to(self._run.device)


class LaggingRollouts(Rollouts):
    """Samples the next batch in a thread, with a copy of the model, while the caller trains on this one.

    Rewards run in the caller's thread, where Ctrl-C and a reward's own alarms reach them.
    """

    def __init__(self, model: LanguageModel, examples: Sequence[Example], reward: Reward, run: Run) -> None:
        device = choose_device(model.config.sampler_device or str(model.device))
        super().__init__(LanguageModel(model.config, device), examples, reward, run)
        self._trained, self._thread = model, ThreadPoolExecutor(max_workers=1)
        self._next: Future[TensorDictBase] | None = None

    def collect(self, step: int) -> TensorDictBase:
        ready = None if self._next is None else self._next.result()
        self._model.weights.load_state_dict(self._trained.weights.state_dict())  # while the thread is idle
        batch = self._judge(self._sample(step, version=step) if ready is None else ready)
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


def open_rollouts(model: LanguageModel, examples: Sequence[Example], reward: Reward, run: Run) -> Rollouts:
    """The way of collecting that ``--collector`` names."""
    return (Rollouts if model.config.collector == "sync" else LaggingRollouts)(model, examples, reward, run)
