"""Closed forms for a normal distribution that is squashed into bounds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from objectives.scoring.heads.normal import IndependentNormalHead


class TanhNormalHead(IndependentNormalHead):
    """The KL is the plain normals', since both are squashed alike."""

    def __init__(self, loc: Tensor, scale: Tensor, low: Any = -1.0, high: Any = 1.0) -> None:
        super().__init__(loc, scale)
        low, high = (x.to(loc.device, non_blocking=True) if isinstance(x, Tensor) else x for x in (low, high))
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.log_radius = self.radius.log() if isinstance(self.radius, Tensor) else math.log(self.radius)

    def log_prob(self, action: Tensor) -> Tensor:
        unit = (action - self.centre) / self.radius
        edge = 1 - torch.finfo(unit.dtype).resolution  # where TorchRL stops inverting
        before = unit.clamp(-edge, edge).atanh()
        return super().log_prob(before) - (_log_tanh_slope(before) + self.log_radius).sum(-1)

    def entropy(self) -> Tensor:
        # A fixed grid in place of random draws, so that padding and splits cannot change the estimate.
        z = torch.linspace(-6, 6, 41, dtype=self.loc.dtype, device=self.loc.device)
        slopes = _log_tanh_slope(self.loc.unsqueeze(-1) + self.scale.unsqueeze(-1) * z)
        return super().entropy() + ((slopes * (-0.5 * z * z).softmax(0)).sum(-1) + self.log_radius).sum(-1)


def _log_tanh_slope(x: Tensor) -> Tensor:
    return 2 * (math.log(2) - x - softplus(-2 * x))
