"""Collecting rewarded answers, either in turn with training or one step behind it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from objectives import KL
from objectives._utils.distributed import Group, list_over, sum_over
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.task import check_digest, digest
from objectives.recipes.run import Run, RunError, choose_device
from objectives.recipes.run.errors import note
from objectives_envs.text import Example
from objectives_envs.text.rewards import Rewards

_PROMPTS_TO_TRY = 32  # before a reward that has judged none of their answers is taken to be broken


class Rollouts:
    """Samples and rewards one batch of answers for each step, with the model's live weights.

    Pass it to `Run.start` under `per_rank`, so that a resumed run continues at the same prompt.

    Attributes:
        env: The `TextEnv` that serves the prompts and calls the rewards.
    """

    def __init__(self, model: LanguageModel, examples: Sequence[Example], reward: Rewards, run: Run) -> None:
        self._model, self._run, self._data = model, run, digest(examples)
        self._config = config = model.config
        run.require_same("the training data", self._data)
        self.env = model.make_env(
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
        """Return the batch for `step`. Its `policy_version` says how many steps its sampler had trained."""
        return self._reward(self._sample(step, version=step), step)

    def metrics(self, batch: TensorDictBase, step: int, kl: KL | None = None) -> dict[str, Tensor]:
        """Return the means of a scored batch over all ranks: rewards, lengths and, with `kl`, the KL."""
        rewarded, chosen, group = batch["next", "rewarded"], batch["token_mask"], self._run.process_group
        rewards = {
            "reward": batch["next", "reward"],
            **{f"reward_{name}": part for name, part in batch.get(("next", "rewards"), {}).items()},
            "reward_unpenalised": batch.get(("next", "reward_unpenalised"), None),
            "reward_before_refill": batch.get("reward_before_refill", None),
        }
        samples = {
            **{name: reward[~reward.isnan()] for name, reward in rewards.items() if reward is not None},
            "answer_tokens": chosen.sum(1),
            "overlong_fraction": batch["next", "overlong"],
            "policy_age": step - batch["policy_version"],
        }
        if "refills" in batch:
            samples["refills"] = batch["refills"]
        if "teacher_log_prob" in batch:
            samples["teacher_kl"] = (batch["old_log_prob"] - batch["teacher_log_prob"])[chosen]
        else:
            chosen = chosen & rewarded
        if kl is not None:
            samples["kl"] = kl(batch["old_log_prob"], batch["ref_log_prob"])[chosen]
        sums = torch.tensor([[v.sum().item(), v.numel()] for v in samples.values()], device=chosen.device)
        metrics = {name: total / n for name, (total, n) in zip(samples, sum_over(sums, group), strict=True)}
        metrics["num_unrewarded"] = sum_over((~rewarded).sum(), group)
        return metrics if kl is None else {**metrics, "kl_coef": kl.coef.clone()}

    def with_logged_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Add the mean of what the rewards have passed to `log_metric`, on all ranks, since the last call.

        A name that the run uses itself gets the prefix ``logged_``.
        """
        by_rank, merged = list_over(self.env.pop_logged_metrics(), self._run.process_group), dict(metrics)
        for name in sorted(set().union(*by_rank)):
            is_taken = name in merged or name in ("iteration", "seconds")
            values = [value for logged in by_rank for value in logged.get(name, ())]
            merged[f"logged_{name}" if is_taken else name] = sum(values) / len(values)
        return merged

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the prompts, and a hash of the data."""
        return {"env": self.env.state_dict(), "data": self._data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved place in the prompts. Data that has changed since is refused."""
        check_digest(self._config, state["data"], self._data)
        self.env.load_state_dict(state["env"])

    def close(self) -> None:
        """Wait for any sampling that is under way."""

    def _sample(self, step: int, version: int, attempt: int = 0) -> TensorDictBase:
        # With a seed for each step, a resumed run draws what the unbroken one would have drawn.
        seed = int(np.random.SeedSequence([self._run.seed, step]).generate_state(attempt + 1)[attempt])
        generator = torch.Generator(self._model.device).manual_seed(seed)
        batch = self._model.sample(self.env.reset(), generator=generator)
        return batch.set("policy_version", torch.full_like(batch["group_id"], version))

    def _further_batches(self, step: int, count: int) -> Iterator[TensorDictBase]:
        return (self.env.step(self._sample(step, step, attempt + 1)) for attempt in range(count))

    def _reward(self, sampled: TensorDictBase, step: int) -> TensorDictBase:
        config, self.env.trainer_state.global_step = self._config, step
        batch = self.env.step(sampled)
        if step == 0 and config.teacher is None:
            self._require_rewards(batch)
            rewards = batch["next", "reward"][batch["next", "rewarded"]].unique().tolist()
            if self._run.is_main and len(rewards) == 1:
                note(
                    f"warning: every reward of the first batch is {rewards[0]}. "
                    f"Check the reward and --max-new-tokens against this sample.\n{self._describe(batch)}"
                )
        if config.refill:
            further = self._further_batches(step, config.refill_tries)
            batch = refill(batch, further, config.group_size, self._run.process_group)
        # By default TensorDict copies without blocking, and then waits only for the current GPU.
        return batch.to(self._run.device, non_blocking=False)

    def _require_rewards(self, batch: TensorDictBase) -> None:
        """Refuse a reward that gives a number for no answer of the first batch.

        A reward may apply to only some prompts, so further ones are tried first. They are not used up.
        """
        several = batch.get(("next", "rewards"), {}).keys()
        silent: dict[str, Any] = {f"the reward {name}": ("next", "rewards", name) for name in several}
        silent = silent or {"--reward": ("next", "reward")}
        batches = math.ceil(_PROMPTS_TO_TRY / self._config.prompts_per_step)
        place = self.env.state_dict()
        for tried in itertools.chain([batch], self._further_batches(0, batches - 1)):
            counts = torch.stack([(~tried[key].isnan()).sum() for key in silent.values()])
            counts = sum_over(counts, self._run.process_group)
            silent = {name: key for (name, key), n in zip(silent.items(), counts, strict=True) if not n}
            if not silent:
                return self.env.load_state_dict(place)
        raise RunError(
            f"{next(iter(silent))} returned None or NaN for all {batches * self._config.answers_per_step} "
            "answers that were tried, so it teaches nothing. Return a number, such as 0 for a wrong answer. "
            f"One of them was:\n{self._describe(batch)}"
        )

    def _describe(self, batch: TensorDictBase) -> str:
        example, completion = self.env.examples[int(batch["example_id"][0])], self.env.completions(batch)[0]
        shown = {"prompt": example.prompt, "completion": completion, "answer": example.answer}
        return "\n".join(f"  {name}: {_shortened(repr(value))}" for name, value in shown.items())


class AsyncRollouts(Rollouts):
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
        batch = self._reward(self._sample(step, version=step) if ready is None else ready, step)
        is_last = step + 1 == self._config.steps
        self._next = None if is_last else self._thread.submit(self._sample, step + 1, version=step)
        return batch

    def state_dict(self) -> dict[str, Any]:
        # The weights that sample the next batch are in no checkpoint, so the batch itself is saved.
        waiting = None if self._next is None else self._next.result().to_dict()
        return {**super().state_dict(), "next": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["next"] is not None:
            self._next = Future()
            self._next.set_result(TensorDict(state["next"], self.env.batch_size, device=self.env.device))

    def close(self) -> None:
        self._thread.shutdown()


def open_rollouts(model: LanguageModel, examples: Sequence[Example], reward: Rewards, run: Run) -> Rollouts:
    """Return the `Rollouts` that ``--collector`` names. Pass it to `Run.closing`, as it may hold a thread."""
    return (Rollouts if model.config.collector == "sync" else AsyncRollouts)(model, examples, reward, run)


def refill(
    batch: TensorDictBase, further: Iterator[TensorDictBase], group_size: int, process_group: Group
) -> TensorDictBase:
    """DAPO's dynamic sampling: replace each group of equal rewards with an unequal one from `further`.

    All ranks take the same number of batches, and so stay at the same place in the prompts. The result has
    that number as `refills`, and `reward_before_refill`, which the choice of groups does not bias.
    """
    groups, refills = batch.reshape(-1, group_size).clone(), 0
    while sum_over((equal := ~_rewards_differ(groups)).sum(), process_group):
        if (new := next(further, None)) is None:
            break
        new, refills = new.reshape(-1, group_size), refills + 1
        for old, found in zip(equal.nonzero()[:, 0], _rewards_differ(new).nonzero()[:, 0], strict=False):
            groups[old] = new[found]
    counts = torch.full_like(batch["group_id"], refills)
    return groups.reshape(-1).update({"refills": counts, "reward_before_refill": batch["next", "reward"]})


def _rewards_differ(groups: TensorDictBase) -> Tensor:
    reward, rewarded = groups["next", "reward"][..., 0], groups["next", "rewarded"][..., 0]
    return reward.where(rewarded, -torch.inf).amax(1) > reward.where(rewarded, torch.inf).amin(1)


def _shortened(text: str) -> str:
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"
