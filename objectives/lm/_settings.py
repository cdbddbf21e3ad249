"""The distribution that sampling settings make of a model's logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from objectives._utils.numerics import widen
from objectives.functional.token_scores import Softmax, check_temperature


@dataclass(frozen=True)
class SamplingSettings:
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        check_temperature(self.temperature)
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be 1 or more, or None to keep every token, but is {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, or None, but is {self.top_p}.")

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or (self.top_p is not None and self.top_p < 1)

    def log_softmax(self, logits: Tensor, keep: Tensor | None = None) -> Tensor:
        """Return log-probs `[N, V]`. The tokens in `keep`, `[N, 1]`, are never cut, so ratios stay finite."""
        logits = widen(logits) / self.temperature
        if self.truncates:
            cut = logits < self._lowest_kept(logits.detach())
            if keep is not None:
                cut.scatter_(1, keep, False)
            logits = logits.masked_fill(cut, -math.inf)
        return logits.log_softmax(1)

    def score(self, logits: Tensor, ids: Tensor, *, entropy: bool, likeliest: int) -> Softmax:
        """Like `sliced_softmax`. Truncation applies to the first of the `ids` and to the entropy alone."""
        ids = torch.cat([ids, logits.topk(min(likeliest, logits.shape[1])).indices], 1) if likeliest else ids
        log_probs = self.log_softmax(logits, keep=ids[:, :1])
        picked = log_probs.gather(1, ids)
        if self.truncates and ids.shape[1] > 1:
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
