"""Advantages that compare the answers to one prompt with each other."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from objectives._utils.checks import check_number
from objectives._utils.distributed import Group
from objectives._utils.keys import Key, as_key, show
from objectives._utils.numerics import constant, same_but_for_ones
from objectives.advantages.grouping import BASELINES, Groups, check_rewards, sample_rewards
from objectives.advantages.module import BatchModule
from objectives.advantages.whiten import whiten
from objectives.batch.layout import Layout, Tokens
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView

_SCALES = ("group", "batch", "mean", None)


class GroupAdvantage(BatchModule):
    """(reward - baseline) / (deviation + eps), one number per sample.

    Groups go by `group_id`, in any order and of any sizes. Masked samples are absent; filtered ones count.
    Rows with one `episode_id` count once, with the sum of their rewards, and all get the same advantage.
    A group of one, or of equal rewards, gets exactly 0 from every baseline but `"given"`.

    Args:
        baseline: The group's `"mean"` (GRPO); the mean of the others, `"leave_one_out"` (RLOO); the mean
            weighted by length, `"length_weighted"` (OPO); or `"given"` in `reward_baseline` (ReMax).
        scale: The unbiased deviation of the rewards of the `"group"` or of the `"batch"`, or `None`
            (Dr. GRPO). Where it is exactly 0, nothing is divided. `"mean"` divides by the group's mean
            reward, and gives 0 where that is not above 0 (MaxRL).
        eps: Added to the deviation.
        layout: Where things are.
        process_group: The ranks that groups may span. Equal ids on two ranks are then one group.

    Examples:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(
        ...     token_mask=torch.ones(4, 3, dtype=torch.bool),
        ...     group_id=torch.tensor([7, 2, 7, 2]),
        ...     next={"reward": torch.tensor([1.0, 10.0, 3.0, 20.0])},
        ...     batch_size=[4],
        ... )
        >>> GroupAdvantage(scale=None)(batch)["advantage"]
        tensor([-1., -5.,  1.,  5.])
    """

    _choices: ClassVar = {"baseline": (*BASELINES, "given"), "scale": _SCALES}

    def __init__(
        self,
        *,
        baseline: str = "mean",
        scale: str | None = "group",
        eps: float = 1e-6,
        layout: Layout = Tokens(),
        process_group: Group = None,
    ) -> None:
        super().__init__(layout)
        check_number("eps", eps)
        self.baseline = baseline
        self.scale = scale
        self.eps = eps
        self.process_group = process_group
        self._declare()

    def _keys(self) -> tuple[list[Key], list[Key]]:
        given = [self.layout.reward_baseline] if self.baseline == "given" else []
        return [self.layout.reward, self.layout.group_id, *given], [self.layout.advantage]

    def _write(self, view: BatchView) -> None:
        reward = view.tensor(self.layout.reward)
        shape = reward.shape if same_but_for_ones(reward.shape, view.batch.shape) else view.batch.shape
        view.write(self.layout.advantage, self._advantage(view).reshape(shape))

    def _advantage(self, view: BatchView) -> Tensor:
        given = self.baseline == "given"
        keys = [self.layout.reward, self.layout.reward_baseline] if given else [self.layout.reward]
        rewards = sample_rewards(view, keys)
        if given and self.scale is None and self.layout.episodes_in(view.batch) is None:  # needs no groups
            check_rewards(view, rewards, keys)
            real = view.real().of_sequences()
            return real.blank((rewards[:, 0] - rewards[:, 1]).reshape(real.shape))
        groups = Groups(view, rewards, keys, self.process_group)
        gap = groups.rewards[:, :1] - groups.given(1, keys[1]) if given else BASELINES[self.baseline](groups)
        return groups.local(gap / _divisor(groups, self.scale, self.eps)[:, :1])


class GDPO(BatchModule):
    """Several rewards, each normalised within its group, then weighted, added and whitened over the samples.

    Adding them first would let the reward with the largest spread drown the others (Liu et al., 2026).
    A reward that is NaN is missing: the sample is out of that one's statistics and gets 0 from it.

    Args:
        weights: `{reward key: weight}`; or a list of weights, one for each column of a `[B, K]` reward.
        baseline: As in `GroupAdvantage`, but not `"given"`.
        scale: As in `GroupAdvantage`.
        eps: As in `GroupAdvantage`.
        layout: Where things are.
        process_group: The ranks that groups may span.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=torch.ones(4, 2), group_id=[0, 0, 1, 1], batch_size=[4])
        >>> batch["next", "reward"] = torch.tensor([0.0, 1.0, 2.0, 2.0])
        >>> batch["tidy"] = torch.tensor([0.0, 100.0, 100.0, 0.0])
        >>> o.GDPO({("next", "reward"): 1.0, "tidy": 1.0})(batch)["advantage"]
        tensor([-1.0954,  1.0954,  0.5477, -0.5477])
    """

    keys: list[Key] | None
    _choices: ClassVar = {"baseline": BASELINES, "scale": _SCALES}

    def __init__(
        self,
        weights: Mapping[Key, float] | Sequence[float],
        *,
        baseline: str = "mean",
        scale: str | None = "group",
        eps: float = 1e-6,
        layout: Layout = Tokens(),
        process_group: Group = None,
    ) -> None:
        super().__init__(layout)
        if not isinstance(weights, Mapping | list | tuple) or not weights:
            raise ValueError(f"weights must be {{reward key: weight}} or a list of weights, got {weights!r}.")
        self.keys = [as_key("A reward", key) for key in weights] if isinstance(weights, Mapping) else None
        self.weights = list(weights.values() if isinstance(weights, Mapping) else weights)
        for weight in self.weights:
            check_number("A weight", weight, low=-math.inf)
        check_number("eps", eps)
        self.baseline, self.scale, self.eps, self.process_group = baseline, scale, eps, process_group
        self._declare()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weights" and isinstance(value, Mapping):
            keys = [as_key("A reward", key) for key in value]
            super().__setattr__(name, list(value.values()))
            name, value = "keys", keys
        super().__setattr__(name, value)

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return [*(self.keys or [self.layout.reward]), self.layout.group_id], [self.layout.advantage]

    def _write(self, view: BatchView) -> None:
        rewards = self._columns(view) if self.keys is None else sample_rewards(view, self.keys)
        names = self.keys or [self.layout.reward] * len(self.weights)
        groups = Groups(view, rewards, names, self.process_group, gaps=True)
        total = groups.rewards.new_zeros(len(groups.rewards))
        for column, (weight, known) in enumerate(zip(self.weights, ~groups.rewards.isnan().T, strict=True)):
            some = groups.among(known, column)
            apart = BASELINES[self.baseline](some) / _divisor(some, self.scale, self.eps)
            total[known] += weight * apart[:, 0]
        view.write(
            self.layout.advantage, groups.local(whiten(total, Selection(None, total.shape), (0,), None))
        )

    def _columns(self, view: BatchView) -> Tensor:
        rewards, wanted = constant(view.tensor(self.layout.reward)), (*view.batch.shape, len(self.weights))
        if not same_but_for_ones(rewards.shape, wanted):
            raise ValueError(
                f"{show(self.layout.reward)} has shape {list(rewards.shape)}, but needs a column for each "
                f"weight, {list(wanted)}. For rewards under keys of their own, give weights as a mapping."
            )
        return rewards


class FlagUniformGroups(BatchModule):
    """Flags the samples of groups whose rewards are all equal, so that `Drop(key)` can leave them out.

    Their advantage is 0 anyway, but they would dilute the mean and still pay the KL penalty.

    Args:
        key: The flag to write.
        layout: Where things are.
        process_group: The ranks that groups may span.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=torch.ones(4, 2), group_id=[0, 0, 1, 1], batch_size=[4])
        >>> batch["next", "reward"] = torch.tensor([0.0, 1.0, 2.0, 2.0])
        >>> o.FlagUniformGroups()(batch)["uniform_group"]
        tensor([False, False,  True,  True])
    """

    def __init__(
        self, key: Key = "uniform_group", *, layout: Layout = Tokens(), process_group: Group = None
    ) -> None:
        super().__init__(layout)
        self.key = as_key("key", key)
        self.process_group = process_group
        self._declare()

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return [self.layout.reward, self.layout.group_id], [self.key]

    def _place(self, key: Key) -> Key:
        return key  # it is per sample

    def _write(self, view: BatchView) -> None:
        keys = [self.layout.reward]
        groups = Groups(view, sample_rewards(view, keys), keys, self.process_group)
        view.batch.set(self.key, groups.local(groups.is_uniform()))


def _divisor(groups: Groups, scale: str | None, eps: float) -> Tensor:
    if scale is None:
        return torch.ones_like(groups.rewards)
    if scale == "mean":  # a sum that only rounding keeps from 0 is not above it
        total, size = groups.sum(groups.rewards), groups.sum(groups.rewards.abs())
        return torch.where(total > torch.finfo(total.dtype).eps * size, total / groups.size(), math.inf)
    if scale == "group":
        variance = groups.sum(groups.centred() ** 2) / (groups.size() - 1).clamp_min(1)
    else:
        shifted = groups.rewards - groups.rewards[:1]
        variance = ((shifted - shifted.mean(0)) ** 2).sum(0, keepdim=True) / max(len(shifted) - 1, 1)
    return torch.where(variance == 0, 1, variance.sqrt() + eps)
