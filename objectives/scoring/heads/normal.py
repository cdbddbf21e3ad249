"""Closed forms for normal distributions."""

import math
from typing import Any

import torch
from torch import Tensor

from objectives.scoring.heads.base import Head

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class NormalHead(Head):
    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        if loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        self.loc, self.scale, self.action_shape = loc, scale, loc.shape
        self.log_scale, self.features = self._sum(scale.log()), 1

    def log_prob(self, action: Tensor) -> Tensor:
        z = (self.loc - action) / self.scale
        return torch.rsub(self.log_scale.add(self._sum(z * z), alpha=0.5), -self.features * HALF_LOG_2PI)

    def entropy(self) -> Tensor:
        return self.log_scale + self.features * (HALF_LOG_2PI + 0.5)

    def kl_from(self, old: Any) -> Tensor:
        second_moment = (old.scale / self.scale) ** 2 + ((old.loc - self.loc) / self.scale) ** 2
        return self.log_scale - old.log_scale + 0.5 * self._sum(second_moment - 1)

    def is_continuous(self) -> bool:
        return True

    def _sum(self, x: Tensor) -> Tensor:
        return x


class IndependentNormalHead(NormalHead):
    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc, scale)
        self.features = self.loc.shape[-1]

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(-1)
