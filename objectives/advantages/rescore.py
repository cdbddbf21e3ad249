"""Writing a policy's log-probs of stored actions into a batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from objectives._utils.checks import check_count, check_type
from objectives._utils.keys import Key, as_key
from objectives.advantages.module import BatchModule
from objectives.batch.layout import Layout, Steps, Tokens
from objectives.batch.view import BatchView, device_of
from objectives.scoring.log_probs import HeadScorer, score_for_a_ratio, scorer_for
from objectives.scoring.reference import parameters_key, stored_distributions
from objectives.scoring.workspace import Workspace

_UNNAMED = Steps()
_PLACES = "_places_in_the_batch"


class Rescore(BatchModule):
    """Scores the stored actions as the loss will, so that the first ratio is 1 but for rounding.

    A sampler's own log-probs can differ from the loss's: generation takes other kernels, or less precision.

    Args:
        actor: The policy to score with.
        layout: The loss's layout. If you name none, a `TokenScorer`'s own is taken.
        into: Where to write the joint log-prob, such as `"ref_log_prob"`. A probabilistic actor's
            distributions go beside it, under `"ref_log_prob_params"`, for an exact KL. By default the old
            log-probs are replaced, and with them any stored distribution parameters.
        max_tokens: The most rows times columns that are scored at once, as in `accumulate`.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl.modules import SafeProbabilisticModule
        >>> from torch.distributions import Categorical
        >>> actor = SafeProbabilisticModule(["logits"], ["action"], distribution_class=Categorical)
        >>> Rescore(actor)(TensorDict(logits=[[0.0, 0.0]], action=[1], batch_size=[1]))["action_log_prob"]
        tensor([-0.6931])
    """

    _takes_packed_rows = True

    def __init__(
        self,
        actor: nn.Module,
        *,
        layout: Layout = _UNNAMED,
        into: Key | None = None,
        max_tokens: int | None = None,
    ) -> None:
        check_type("actor", actor, nn.Module, "a TensorDict module")
        if layout is _UNNAMED:
            own = (getattr(part, "layout", None) for part in actor.modules())
            layout = next((found for found in own if isinstance(found, Tokens)), layout)
        super().__init__(layout)
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        self.max_tokens = max_tokens
        self.actor: Any = actor
        self.into = None if into is None else as_key("into", into)
        self._declare()

    def _keys(self) -> tuple[list[Key], list[Key]]:
        scorer = scorer_for(self.actor, self.layout)
        reads = self.actor.in_keys if hasattr(self.actor, "optional_in_keys") else scorer.in_keys
        if self.into is None:
            return reads, scorer.old_keys
        return reads, [self.into, parameters_key(self.into)] if isinstance(scorer, HeadScorer) else [
            self.into
        ]

    def _write(self, view: BatchView) -> None:
        entries = self._score(view) if self.max_tokens is None else self._in_parts(view)
        if self.into is not None and (stale := view.find(parameters_key(self.into))):
            del view.batch[stale]
        for key, entry in entries.items():
            view.batch.set(key, entry)

    def _score(self, view: BatchView) -> dict[Key, Tensor]:
        with set_recurrent_mode(True):
            scores = score_for_a_ratio(self.actor, Workspace(view, view.decisions()))
        if self.into is None:
            return scores.stored_entries()
        place = self._place(self.into)
        return {place: scores.log_prob} | stored_distributions(scores.heads, parameters_key(place))

    def _in_parts(self, view: BatchView) -> dict[Key, Tensor]:
        # Parts lose columns, so each carries the places of those that it keeps.
        places = torch.arange(view.shape.numel(), device=device_of(view.batch)).view(view.shape)
        whole: dict[Key, Tensor] = {}
        for part in BatchView(view.batch.copy().set(_PLACES, places), self.layout).cut(None, self.max_tokens):
            for key, entry in self._score(BatchView(part, self.layout)).items():
                if key not in whole:
                    whole[key] = entry.new_zeros(view.shape)
                whole[key].view(-1)[part.get(_PLACES)] = entry
        return whole
