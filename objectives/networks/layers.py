"""The hidden layers of an actor or a critic."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "elu": nn.functional.elu}


def linear(inputs: int, outputs: int, *, gain: float) -> nn.Linear:
    """A layer with orthogonal weights and no initial bias."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Trunk(nn.ModuleList):
    def __init__(self, features: int, hidden: Sequence[int], activation: str) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f'activation must be "tanh", "relu" or "elu", but is {activation!r}.')
        sizes = itertools.pairwise((features, *hidden))
        super().__init__(linear(inputs, outputs, gain=math.sqrt(2)) for inputs, outputs in sizes)
        self.activation = activation

    def forward(self, features: Tensor) -> Tensor:
        for layer in self:
            features = ACTIVATIONS[self.activation](layer(features))
        return features


class AutocastTrunk(Trunk):
    """Autocast lives here so that acting, rescoring and the loss cannot disagree about it."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(features).float()


def make_trunk(features: int, hidden: Sequence[int], activation: str, bf16: bool) -> Trunk:
    return (AutocastTrunk if bf16 else Trunk)(features, hidden, activation)
