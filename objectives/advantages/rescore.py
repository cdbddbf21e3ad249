"""Writing a policy's log-probs of stored actions into a batch."""

from typing import Any

from torch import nn
from torchrl.modules import set_recurrent_mode

from objectives._utils.checks import check_type
from objectives._utils.keys import Key, as_key
from objectives.advantages.module import BatchModule
from objectives.batch.layout import Layout, Steps
from objectives.batch.view import BatchView
from objectives.scoring.scorers import scorer_for
from objectives.scoring.workspace import Workspace


class Rescore(BatchModule):
    """Scores the stored actions as the loss will, so that the first ratio is 1 but for rounding.

    A sampler's own log-probs can differ from the loss's: a tanh saturates, or generation takes other kernels.

    Args:
        actor: The policy to score with.
        layout: The loss's layout.
        into: Where to write the joint log-prob, such as `"ref_log_prob"`. By default the old log-probs are
            replaced, and with them any stored distribution parameters.
    """

    _takes_packed_rows = True

    def __init__(self, actor: nn.Module, *, layout: Layout = Steps(), into: Key | None = None) -> None:
        super().__init__(layout)
        check_type("actor", actor, nn.Module, "a TensorDict module")
        self.actor = actor
        self.into = None if into is None else as_key("into", into)
        self._declare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_scorer", None)  # format 1 holds what it had worked out about its actor
        super().__setstate__(state)

    def _keys(self) -> tuple[list[Key], list[Key]]:
        scorer = scorer_for(self.actor, self.layout)
        return scorer.in_keys, scorer.old_keys if self.into is None else [self.into]

    def _write(self, view: BatchView) -> None:
        with set_recurrent_mode(True):
            scores = scorer_for(self.actor, self.layout).score(Workspace(view, view.decisions()))
        if self.into is not None:
            view.write(self.into, scores.log_prob)
        else:
            for key, entry in scores.stored_entries().items():
                view.batch.set(key, entry)
