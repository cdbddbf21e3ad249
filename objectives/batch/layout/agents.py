"""The layout of several agents' steps."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.internals import lookup
from objectives._utils.keys import Key, join, missing, path, show
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.layout.steps import Steps


@dataclass(frozen=True)
class Agents(Steps):
    """One decision per agent and step: a batch of size `[*B]` holds `[*B, N]` decisions.

    Each key is looked up under the group first, so `("next", "reward")` finds
    `("next", "agents", "reward")`. An entry at the root with one value per step is shared by the team.
    `(group, "mask")` is a mask too: PettingZoo's wrapper sets it false where an agent does not act. An agent
    that is masked and not done waits for its turn, and what it is paid meanwhile goes to its last move.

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
        places = self._in_group_first(key)
        return (*places, *self._in_group_first(join(key[1:]))) if key in self._or_at_root else places

    def turns_in(self, batch: TensorDictBase) -> list[Key]:
        def is_per_agent(key: Key) -> bool:
            entry = lookup(batch, key)
            is_wide = isinstance(entry, Tensor) and entry.numel() > batch.numel()
            return is_wide or len(self._in_group_first(key)) == 1

        return list(filter(is_per_agent, self.masks_in(batch)))

    def _in_group_first(self, key: Key) -> tuple[Key, ...]:
        names = path(key)
        step = names[:1] if names[0] == "next" else ()
        inside = names[len(step) :]
        if inside[: len(path(self.group))] == path(self.group):
            return (key,)
        return (join(step, self.group, inside), key)

    def _usual_masks(self) -> list[Key]:
        return [*super()._usual_masks(), join(self.group, "mask")]

    def _is_mask(self, batch: TensorDictBase, key: Key) -> bool:
        if key != join(self.group, "mask"):
            return super()._is_mask(batch, key)
        entry = lookup(batch, key)  # with a flag for each action, it is an action mask
        return isinstance(entry, Tensor) and same_but_for_ones(entry.shape, self.shape_of(batch))

    def is_per_decision(self, place: Key, found: torch.Size, shape: torch.Size) -> bool:
        # A global state whose width happens to equal the number of agents is still per sample.
        return found[: len(shape)] == shape and (len(found) > len(shape) or len(self.places(place)) == 1)

    def shape_advice(self, found: torch.Size, shape: torch.Size) -> str:
        return "Give each agent one value; only rewards, flags, values and advantages may be shared."
