"""A module that builds its distribution in a way of its own."""

from dataclasses import dataclass
from typing import Any

from tensordict.nn import CompositeDistribution

from objectives._utils.keys import Key, leaf_keys, overlap, show_all
from objectives.scoring.draws import Draw, Prepare
from objectives.scoring.heads import Head
from objectives.scoring.modules import keys_out
from objectives.scoring.workspace import Workspace


@dataclass
class OpaqueDraw(Draw):
    """Calls `module.get_dist`, and keeps what that writes for the critic and the terms."""

    module: Any

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        if space.valid.mask is not None and not self.parameter_keys:  # it runs its networks itself
            space.make_finite(self.in_keys or leaf_keys(space.view.batch))
        entries = space.tensordict()
        for key, entry in self.parameters(space).items():
            entries.set(key, prepare(entry))
        before = dict(entries.items(True, True))
        distribution = self.module.get_dist(entries)
        written = [key for key, entry in entries.items(True, True) if before.get(key) is not entry]
        space.adopt(entries, written)
        parts = distribution.dists if isinstance(distribution, CompositeDistribution) else None
        if parts is None:
            return dict.fromkeys(self.log_prob_keys, Head(distribution))
        if set(parts) != set(self.log_prob_keys):
            raise ValueError(
                f"The actor's distribution has the heads {show_all(parts)}, but its actions are said to be "
                f"{show_all(self.log_prob_keys)}. Name them all: loss.set_keys(action=[...])."
            )
        return {key: Head(parts[key]) for key in self.log_prob_keys}


def may_write(stages: list[Any], keys: list[Key]) -> bool:
    """Whether an actor's stages may write one of `keys`. A `get_dist` of its own may write anything."""
    written = [name for stage in stages for name in keys_out(stage)]
    unknown = any(isinstance(stage, OpaqueDraw) for stage in stages)
    return unknown or any(overlap(key, name) for key in keys for name in written)
