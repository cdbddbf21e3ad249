"""The layout of several agents' steps."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, join, missing, path, show
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.layout.steps import Steps


@dataclass(frozen=True)
class Agents(Steps):
    """One decision per agent and step: a batch of size `[*B]` holds `[*B, N]` decisions.

    Each key is looked up under the group first, so `("next", "reward")` finds
    `("next", "agents", "reward")`. An entry at the root with one value per step is shared by the team.
    By default `(group, "mask")` is a mask too: PettingZoo's wrapper sets it false where an agent is absent.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> team = TensorDict(mask=[[True, False, True]], advantage=[[1.0, 9.0, 3.0]], batch_size=[1, 3])
        >>> team["log_prob"] = team["old_log_prob"] = torch.zeros(1, 3)
        >>> o.ppo(None, None, layout=o.Agents("team"))(TensorDict(team=team, batch_size=[1]))["total"]
        tensor(-2.)
    """

    group: Key = "agents"

    decision: ClassVar[str] = "agent and step"
    per_agent: ClassVar[bool] = True

    def shape_of(self, batch: TensorDictBase) -> torch.Size:
        group = batch.get(self.group, None)
        if not isinstance(group, TensorDictBase):
            raise missing([self.group], batch, "Name the agents' sub-TensorDict with Agents(group=...).")
        for entry in [group] if group.ndim > batch.ndim else group.values(True, True):
            if entry.ndim > batch.ndim:
                return entry.shape[: batch.ndim + 1]
        raise ValueError(
            f"{show(self.group)} has no agent dimension after the batch size {list(batch.shape)}. "
            "Give it the batch size [*B, N]."
        )

    def places(self, key: Key) -> tuple[Key, ...]:
        names = path(key)
        step = names[:1] if names[0] == "next" else ()
        inside = names[len(step) :]
        if inside[: len(path(self.group))] == path(self.group):
            return (key,)
        return (join(step, self.group, inside), key)

    def mask_keys(self) -> list[Key]:
        return [*super().mask_keys(), *([join(self.group, "mask")] if self.is_optional(self.mask) else [])]

    def masks_in(self, batch: TensorDictBase) -> list[Key]:
        keys, alive = super().masks_in(batch), join(self.group, "mask")
        if self.is_optional(self.mask) and alive in keys:
            entry = batch.get(alive)
            if not (isinstance(entry, Tensor) and same_but_for_ones(entry.shape, self.shape_of(batch))):
                keys.remove(alive)  # with a flag for each action, it is an action mask
        return keys

    def is_per_decision(self, place: Key, found: torch.Size, shape: torch.Size) -> bool:
        # A global state whose width happens to equal the number of agents is still per sample.
        return found[: len(shape)] == shape and (len(found) > len(shape) or len(self.places(place)) == 1)

    def shape_advice(self, found: torch.Size, shape: torch.Size) -> str:
        return "Give each agent one value; only rewards, flags, values and advantages may be shared."
