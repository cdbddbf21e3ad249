"""Holds the loss and the batch under audit, and scores the batch again under other conditions."""

import functools
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from objectives._utils.keys import Key
from objectives._utils.preserve import preserved
from objectives.batch.view import device_of
from objectives.loss.objective import Objective
from objectives.scoring.log_probs import Scores, scorer_for


class Probe:
    def __init__(self, loss: Objective, batch: TensorDictBase) -> None:
        self.loss = loss
        self.layout: Any = loss.layout  # each check is run only on the layouts that it knows
        self.actor = loss.actor_network
        self.terms = loss.terms.values()
        self.scorer = scorer_for(self.actor, self.layout)
        self.step = loss.decisions(batch)
        self.view = self.step.view
        self.valid: Any = self.step.valid
        self.batch = self.view.batch
        self.mask = self.valid.dense(device_of(self.batch))

    @functools.cached_property
    def scores(self) -> Scores:
        return self.score()

    def score(self, batch: TensorDictBase | None = None, recurrent: bool = True) -> Scores:
        """The actor's scores, as the loss would get them."""
        with (
            preserved(self.loss),
            set_recurrent_mode(recurrent),
            set_interaction_type(InteractionType.DETERMINISTIC),
        ):
            return self.loss.decisions(self.batch if batch is None else batch).scores

    def stored(self, key: Key | None) -> Tensor | None:
        place = None if key is None else self.view.find(key)
        entry = None if place is None else self.batch.get(place)
        return entry if isinstance(entry, Tensor) else None

    def is_guarded(self) -> bool:
        """Whether a correction or a filter looks at the sampler's log-probs."""
        parts = [part for part in (*self.terms, *self.loss.filters) if hasattr(part, "reads")]
        return any(self.layout.generation_log_prob in part.reads(self.layout) for part in parts)

    def where(self, flags: Tensor) -> str:
        """How many of the valid decisions are flagged, and the first."""
        flags = flags & self.mask
        first = flags.nonzero()[0].tolist()
        return f"{int(flags.sum())} of {int(self.mask.sum())} valid decisions (first at {first})"
