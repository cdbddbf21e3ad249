"""Closed forms for a choice among classes."""

from typing import Any

import torch
from torch import Tensor

from objectives.scoring.heads.base import Head

_FEW_CLASSES = 16  # kernels are slow along so short a dimension, so it goes first


class CategoricalHead(Head):
    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        if mask is not None:
            logits = torch.where(mask, logits, -torch.inf)
        self.action_shape, self.classes = logits.shape[:-1], logits.shape[-1]
        self._dim = 0 if self.classes < _FEW_CLASSES and logits.ndim == 2 else -1
        self._log_probs = (logits if self._dim else logits.t()).log_softmax(self._dim)

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs.movedim(self._dim, -1)

    def log_prob(self, action: Tensor) -> Tensor:
        index = action if action.dtype is torch.long else action.long()
        return self._log_probs.gather(self._dim, index.unsqueeze(self._dim)).squeeze(self._dim)

    def entropy(self) -> Tensor:
        log_probs = _finite(self._log_probs)
        return -(log_probs.exp() * log_probs).sum(self._dim)

    def kl_from(self, old: Any) -> Tensor:
        gap = _finite(old.log_probs) - _finite(self.log_probs)
        return (old.log_probs.exp() * gap).sum(-1)

    def in_range(self, action: Tensor) -> Tensor:
        return action.clamp(0, self.classes - 1)

    def is_continuous(self) -> bool:
        return False


class OneHotHead(CategoricalHead):
    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(logits, mask)
        self.action_shape = logits.shape

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob((action.byte() if action.dtype is torch.bool else action).argmax(-1))

    def in_range(self, action: Tensor) -> Tensor:
        return action


def _finite(log_probs: Tensor) -> Tensor:
    """A forbidden action's log 0 is multiplied by 0, so any finite number may stand for it."""
    return torch.threshold(log_probs, -1e20, -1e20)
