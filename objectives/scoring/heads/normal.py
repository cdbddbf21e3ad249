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
        self.loc, self.scale = loc, scale
        self.log_normaliser = scale.log() + HALF_LOG_2PI
        self.action_shape = self.loc.shape

    def log_prob(self, action: Tensor) -> Tensor:
        z = (self.loc - action) / self.scale
        return torch.addcmul(self.log_normaliser, z, z, value=0.5).neg()

    def entropy(self) -> Tensor:
        return self.log_normaliser + 0.5

    def kl_from(self, old: Any) -> Tensor:
        second_moment = (old.scale / self.scale) ** 2 + ((old.loc - self.loc) / self.scale) ** 2
        return self.log_normaliser - old.log_normaliser + 0.5 * (second_moment - 1)

    def is_continuous(self) -> bool:
        return True


class IndependentNormalHead(NormalHead):
    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action).sum(-1)
