"""The layout of environment steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.internals import lookup
from objectives._utils.keys import Key, as_key, join, under_next
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.layout.base import DEFAULT, Keys, Layout, as_list
from objectives.batch.layout.spelling import RESULTS


@dataclass(frozen=True, kw_only=True)
class Steps(Layout):
    """One decision per step: a batch of size `[*B]` holds `[*B]` decisions. The keys are TorchRL's.

    Attributes:
        action: The stored action, or a list in the order of the actor's heads. Default: the actor's keys.
        old_log_prob: One key for the joint log-prob, or a list with one per head. Default: the actor's
            keys, or `"old_log_prob"` when the actor has no distribution.
        done: As `reward` and `terminated`, it is read under `"next"`, where an environment writes what a step
            led to. A key that you name is read at the root only if there is none under `"next"`.
        traj_ids: Advantages stop where it changes. By default it is `("collector", "traj_ids")` or
            `"traj_ids"`, if the batch has one.
        head_masks: `{action key: flag key}`. A head is left out of the steps where its flag is false.

    Examples:
        >>> Steps(reward="cost").reward
        ('next', 'cost')
    """

    action: Keys | None = None
    done: Key = ("next", "done")
    terminated: Key = ("next", "terminated")
    traj_ids: Key | None = DEFAULT
    head_masks: Mapping[Key, Key] | None = field(default=None, hash=False)
    # The keys under "next" that the user named without it, and that may therefore be at the root.
    _or_at_root: tuple[Key, ...] = field(default=(), repr=False, compare=False)

    decision: ClassVar[str] = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in RESULTS:
            if (key := under_next(getattr(self, name))) != getattr(self, name):
                object.__setattr__(self, name, key)
                object.__setattr__(self, "_or_at_root", (*self._or_at_root, key))
        if self.head_masks is None:
            return
        if not isinstance(self.head_masks, Mapping):
            raise ValueError(f"head_masks must be {{action key: flag key}}, got {self.head_masks!r}.")
        flags = {as_key("head_masks", head): as_key("head_masks", on) for head, on in self.head_masks.items()}
        object.__setattr__(self, "head_masks", flags)

    def shape_of(self, batch: TensorDictBase) -> torch.Size:
        return batch.batch_size

    def places(self, key: Key) -> tuple[Key, ...]:
        return (key, join(key[1:])) if key in self._or_at_root else (key,)

    def ids_in(self, batch: TensorDictBase) -> Key | None:
        if self.traj_ids is None or not self.is_optional(self.traj_ids):
            return self.traj_ids
        return self.find(batch, self.traj_ids) or self.find(batch, "traj_ids")

    def _usual_masks(self) -> list[Key]:
        return [
            *super()._usual_masks(),
            "mask",
        ]  # split_trajectories writes it, if no collector made the batch

    def _is_mask(self, batch: TensorDictBase, key: Key) -> bool:
        entry = lookup(batch, key)
        if entry is None or key != "mask":
            return entry is not None
        # Under so plain a name there may also be an action mask, or the flag of a head.
        is_flag = isinstance(entry, Tensor) and entry.dtype is torch.bool
        return (
            is_flag and same_but_for_ones(entry.shape, batch.shape) and key not in self.head_flags().values()
        )

    def action_keys(self) -> list[Key]:
        return as_list(self.action)

    def head_flags(self) -> Mapping[Key, Key]:
        return self.head_masks or {}

    def shape_advice(self, found: torch.Size, shape: torch.Size) -> str:
        return (
            "Make whatever writes it give one number per step. "
            "For agents or tokens, give an Objective layout=Agents() or layout=Tokens()."
        )
