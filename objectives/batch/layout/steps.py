"""The layout of environment steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from tensordict import TensorDictBase

from objectives._utils.keys import Key, as_key
from objectives.batch.layout.base import DEFAULT, Keys, Layout, as_list


@dataclass(frozen=True, kw_only=True)
class Steps(Layout):
    """One decision per step: a batch of size `[*B]` holds `[*B]` decisions. The keys are TorchRL's.

    Attributes:
        action: The stored action, or a list in the order of the actor's heads. Default: the actor's keys.
        old_log_prob: One key for the joint log-prob, or a list with one per head. Default: the actor's
            keys, or `"old_log_prob"` when the actor has no distribution.
        traj_ids: Advantages stop where it changes. Optional like `mask`; default
            `("collector", "traj_ids")`.
        head_masks: `{action key: flag key}`. A head is left out of the steps where its flag is false.

    Examples:
        >>> Steps(mask="valid").mask_keys()
        ['valid']
    """

    action: Keys | None = None
    done: Key = ("next", "done")
    terminated: Key = ("next", "terminated")
    traj_ids: Key | None = DEFAULT
    head_masks: Mapping[Key, Key] | None = field(default=None, hash=False)

    decision: ClassVar[str] = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_masks is None:
            return
        if not isinstance(self.head_masks, Mapping):
            raise ValueError(f"head_masks must be {{action key: flag key}}, got {self.head_masks!r}.")
        flags = {as_key("head_masks", head): as_key("head_masks", on) for head, on in self.head_masks.items()}
        object.__setattr__(self, "head_masks", flags)

    def shape_of(self, batch: TensorDictBase) -> torch.Size:
        return batch.batch_size

    def action_keys(self) -> list[Key]:
        return as_list(self.action)

    def head_flags(self) -> Mapping[Key, Key]:
        return self.head_masks or {}

    def shape_advice(self, found: torch.Size, shape: torch.Size) -> str:
        return (
            "If the last dimension is agents, pass layout=Agents(); if tokens, layout=Tokens(). "
            "Otherwise make whatever writes it give one number per step."
        )
