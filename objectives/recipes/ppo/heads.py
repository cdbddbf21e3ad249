"""The last layer of a policy: one head for each leaf of the action spec."""

import abc
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal, OneHotCategorical
from torch.nn.functional import one_hot
from torchrl import data as specs
from torchrl.modules import TanhNormal

_NEVER = -1e9  # the logit of a choice that does not exist; finite, so that it times its probability is 0


def linear(inputs: int, outputs: int, *, gain: float) -> nn.Linear:
    """A layer with orthogonal weights and no initial bias."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Head(nn.Module, abc.ABC):
    """Maps features to the arguments of `distribution`, by name. It starts out nearly blind to them."""

    distribution: type[Distribution]
    arguments: tuple[str, ...]

    def __init__(self, features: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.layer = linear(features, math.prod(shape), gain=0.01)
        self.shape = shape
        self.options: dict[str, Any] = {}

    def _project(self, features: Tensor) -> Tensor:
        output = self.layer(features)
        return output if len(self.shape) == 1 else output.unflatten(-1, self.shape)

    @abc.abstractmethod
    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        """A sample, or else the likeliest action, without the cost of building the distribution."""


class ChoiceHead(Head):
    """Independent choices. `counts` has the action's shape, and holds each one's number of options."""

    distribution: type[Distribution] = Categorical
    arguments = ("logits",)
    missing: Tensor | None

    def __init__(self, features: int, counts: Tensor) -> None:
        super().__init__(features, (*counts.shape, int(counts.max())))
        missing = torch.arange(self.shape[-1]) >= counts.unsqueeze(-1)
        self.register_buffer("missing", missing if missing.any() else None, persistent=False)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        logits = self._project(features)
        return {"logits": logits if self.missing is None else logits.masked_fill(self.missing, _NEVER)}

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        logits = arguments["logits"]
        if explore:  # the Gumbel-max trick
            logits = logits - torch.empty_like(logits).exponential_().log_()
        return logits.argmax(-1)


class OneHotHead(ChoiceHead):
    """A choice that the environment takes as a one-hot vector."""

    distribution = OneHotCategorical

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        return one_hot(super().act(arguments, explore=explore), self.shape[-1])


class NormalHead(Head):
    """A Gaussian whose spread is learned apart from the state. ±1 in the network is `low` and `high`."""

    distribution: type[Distribution] = Normal
    arguments = ("loc", "scale")
    centre: Tensor
    radius: Tensor

    def __init__(self, features: int, low: Tensor, high: Tensor) -> None:
        super().__init__(features, tuple(low.shape))
        self.log_scale = nn.Parameter(torch.zeros(self.shape))
        self.register_buffer("centre", (high + low) / 2, persistent=False)
        self.register_buffer("radius", ((high - low) / 2).clamp(min=1e-6), persistent=False)
        self._is_unit = bool((low == -1).all() and (high == 1).all())

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        loc, scale = self._project(features), self.log_scale.exp()
        if not self._is_unit:
            loc, scale = self.centre + self.radius * loc, self.radius * scale
        return {"loc": loc, "scale": scale.expand_as(loc)}

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        loc = arguments["loc"]
        return loc.addcmul(arguments["scale"], torch.randn_like(loc)) if explore else loc


class TanhHead(NormalHead):
    """A Gaussian that a tanh squashes into the bounds."""

    distribution = TanhNormal

    def __init__(self, features: int, low: Tensor, high: Tensor, *, device: torch.device) -> None:
        super().__init__(features, -torch.ones_like(low), torch.ones_like(high))
        self.options = {"low": low.to(device), "high": high.to(device)}

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        share = (super().act(arguments, explore=explore).tanh() + 1) / 2
        return torch.lerp(self.options["low"], self.options["high"], share)


def make_head(spec: specs.TensorSpec, features: int, *, tanh: bool) -> Head:
    """The head for one decision's `spec`, which has no batch or agent dimension."""
    device, spec = spec.device or torch.device("cpu"), spec.to("cpu")
    if type(spec) is specs.OneHot:
        return OneHotHead(features, torch.full(spec.shape[:-1], spec.n))
    if isinstance(spec, specs.MultiCategorical):
        return ChoiceHead(features, spec.nvec.expand(spec.shape))
    if isinstance(spec, specs.Categorical):
        return ChoiceHead(features, torch.full(spec.shape, 2 if isinstance(spec, specs.Binary) else spec.n))
    if isinstance(spec, specs.BoundedContinuous):
        low, high = (bound.float().expand(spec.shape).clone() for bound in (spec.space.low, spec.space.high))
        if (high - low).isfinite().all():
            return TanhHead(features, low, high, device=device) if tanh else NormalHead(features, low, high)
    if isinstance(spec, specs.BoundedContinuous | specs.UnboundedContinuous):
        return NormalHead(features, -torch.ones(spec.shape), torch.ones(spec.shape))
    raise ValueError(f"There is no policy head for a {type(spec).__name__} action. Build the actor by hand.")
