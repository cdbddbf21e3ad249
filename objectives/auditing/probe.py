"""A loss and a batch under audit, and the means to score the batch again under other conditions."""

import functools

from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from objectives._utils.keys import Key
from objectives._utils.preserve import preserved
from objectives.batch.view import device_of
from objectives.loss.objective import Objective
from objectives.scoring.scores import Scores
from objectives.scoring.workspace import Workspace


class Probe:
    def __init__(self, loss: Objective, batch: TensorDictBase) -> None:
        self.loss = loss
        self.layout = loss.layout
        self.actor = loss.actor_network
        self.view, self.valid = loss._select(batch)
        self.batch = self.view.batch
        self.mask = self.valid.dense(device_of(self.batch))

    @functools.cached_property
    def scores(self) -> Scores:
        return self.score()

    def score(self, batch: TensorDictBase | None = None, recurrent: bool = True) -> Scores:
        """The actor's scores, as the loss would get them."""
        view, valid = (self.view, self.valid) if batch is None else self.loss._select(batch)
        with (
            preserved(self.loss),
            set_recurrent_mode(recurrent),
            set_interaction_type(InteractionType.DETERMINISTIC),
        ):
            return self.loss._scorer.score(Workspace(view, valid))

    def stored(self, key: Key) -> Tensor | None:
        place = self.view.find(key)
        entry = None if place is None else self.batch.get(place)
        return entry if isinstance(entry, Tensor) else None

    def where(self, flags: Tensor) -> str:
        """How many of the valid decisions are flagged, and the first."""
        flags = flags & self.mask
        first = flags.nonzero()[0].tolist()
        return f"{int(flags.sum())} of {int(self.mask.sum())} valid decisions (first at {first})"
