"""The distribution that sampling settings make of a model's logits."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from objectives._utils.numerics import widen
from objectives.functional.token_scores import Softmax


@dataclass(frozen=True)
class SamplingSettings:
    temperature: float
    top_k: int | None
    top_p: float | None

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or (self.top_p is not None and self.top_p < 1)

    def log_softmax(self, logits: Tensor, drawn: Tensor | None = None, kept: Tensor | None = None) -> Tensor:
        """Return log-probs `[N, V]`.

        The `drawn` tokens, `[N, 1]`, are never cut, so ratios stay finite. The ids that a sampler `kept`,
        `[N, K]` padded with -1, take the place of `top_k` and `top_p` in each row that has any.
        """
        logits = widen(logits) / self.temperature
        if not self.truncates and kept is None:
            return logits.log_softmax(1)
        cut = logits < (self._lowest_kept(logits.detach()) if self.truncates else -math.inf)
        if kept is not None:
            cut |= (kept >= 0).any(1, keepdim=True)
            cut.scatter_(1, torch.where(kept >= 0, kept, cast(Tensor, drawn)), False)
        if drawn is not None:
            cut.scatter_(1, drawn, False)
        return logits.masked_fill(cut, -math.inf).log_softmax(1)

    def score(
        self, logits: Tensor, ids: Tensor, kept: Tensor | None, *, entropy: bool, likeliest: int
    ) -> Softmax:
        """Like `sliced_softmax`. Truncation applies to the first of the `ids` and to the entropy alone."""
        ids = torch.cat([ids, logits.topk(min(likeliest, logits.shape[1])).indices], 1) if likeliest else ids
        log_probs = self.log_softmax(logits, ids[:, :1], kept)
        picked = log_probs.gather(1, ids)
        if (self.truncates or kept is not None) and ids.shape[1] > 1:
            whole = SamplingSettings(self.temperature, None, None).log_softmax(logits)
            picked = torch.cat([picked[:, :1], whole.gather(1, ids[:, 1:])], 1)
        if not entropy:
            return Softmax(picked, ids, None)
        return Softmax(picked, ids, -(log_probs.exp() * log_probs.masked_fill(log_probs.isinf(), 0)).sum(1))

    def _lowest_kept(self, logits: Tensor) -> Tensor:
        vocabulary = logits.shape[1]
        kept = logits.topk(min(self.top_k or vocabulary, vocabulary), dim=1).values
        if self.top_p is None or self.top_p == 1:
            return kept[:, -1:]
        still_short = kept.softmax(1).cumsum(1)[:, :-1] < self.top_p
        return kept.gather(1, still_short.sum(1, keepdim=True))
