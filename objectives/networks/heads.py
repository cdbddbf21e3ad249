"""The last layer of a policy: one head for each leaf of the action spec."""

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal, OneHotCategorical
from torch.nn.functional import one_hot
from torchrl import data as specs
from torchrl.modules import TanhNormal

from objectives._utils.numerics import widen
from objectives.networks.layers import linear

NEVER = -1e9  # the logit of a forbidden or absent option; finite, so that it times its probability is 0
_NO_BOUND = 1e18  # a larger one, such as float32's largest number, stands for none
_WIDE = 2.0**16  # stretched this far, a tanh is a straight line where the actions are


class Head(nn.Module, abc.ABC):
    """Maps features to the arguments of `distribution`. Its initial weights are small."""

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
        """Sample an action, or take the likeliest one, without the cost of building the distribution."""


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
        return {"logits": logits if self.missing is None else logits.masked_fill(self.missing, NEVER)}

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        logits = arguments["logits"]
        if explore:  # the Gumbel-max trick
            # The floor keeps a draw of 0 from lifting a forbidden option to infinity.
            logits = logits - torch.empty_like(logits).exponential_().clamp_min_(1e-30).log_()
        return logits.argmax(-1)


class OneHotHead(ChoiceHead):
    """A choice that the environment takes as a one-hot vector."""

    distribution = OneHotCategorical

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        return one_hot(super().act(arguments, explore=explore), self.shape[-1])


class NormalHead(Head):
    """A Gaussian whose deviation does not depend on the state. Outputs of ±1 map to `low` and `high`.

    A dimension with one bound starts one unit inside it, and one without starts at 0.
    """

    distribution: type[Distribution] = Normal
    arguments = ("loc", "scale")
    bounds: Tensor  # to which the likeliest action is clipped
    centre: Tensor
    radius: Tensor

    def __init__(self, features: int, low: Tensor, high: Tensor, *, device: torch.device) -> None:
        super().__init__(features, tuple(low.shape))
        self.log_scale = nn.Parameter(torch.zeros(self.shape))
        self.register_buffer("bounds", torch.stack([low, high]), persistent=False)
        # If only some dimensions have bounds, the scaling is part of the state_dict.
        is_saved = not _is_bounded(low, high).all() and bool(self.bounds.abs().min() < _NO_BOUND)
        for name, value in self._scaling(low, high).items():
            self.register_buffer(name, value.to(device), persistent=is_saved)
        is_plain = not is_saved and low.dtype is not torch.float64  # the scaling also widens the action
        self._is_unit = is_plain and bool((self.centre == 0).all() and (self.radius == 1).all())

    @staticmethod
    def _scaling(low: Tensor, high: Tensor) -> dict[str, Tensor]:
        inside = torch.where(low > -_NO_BOUND, low + 1, torch.where(high < _NO_BOUND, high - 1, 0))
        centre = torch.where(_is_bounded(low, high), (high + low) / 2, inside)
        return {"centre": centre, "radius": torch.where(_is_range(low, high), (high - low) / 2, 1)}

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        loc, scale = self._project(features), self.log_scale.exp()
        if not self._is_unit:
            loc, scale = self.centre + self.radius * loc, self.radius * scale
        return {"loc": loc, "scale": scale.expand_as(loc)}

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        # A sample is not clipped, since its log-prob is that of the plain draw.
        return _draw(**arguments) if explore else arguments["loc"].clamp(*self.bounds)


class TanhHead(NormalHead):
    """A Gaussian that a tanh squashes into the bounds. A dimension without a range stays Gaussian."""

    distribution = TanhNormal
    low: Tensor
    high: Tensor

    def __init__(self, features: int, low: Tensor, high: Tensor, *, device: torch.device) -> None:
        super().__init__(features, low, high, device=device)
        self.options = {"low": self.low, "high": self.high}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.options.update(low=self.low, high=self.high)  # in place, since the actor holds this dictionary
        return self

    @staticmethod
    def _scaling(low: Tensor, high: Tensor) -> dict[str, Tensor]:
        squashed, centre = _is_range(low, high), NormalHead._scaling(low, high)["centre"]
        return {
            "centre": torch.zeros_like(low),
            "radius": torch.where(squashed, 1, 1 / _WIDE),
            "low": torch.where(squashed, low, centre - _WIDE),
            "high": torch.where(squashed, high, centre + _WIDE),
        }

    def act(self, arguments: dict[str, Tensor], *, explore: bool) -> Tensor:
        unit = (_draw(**arguments) if explore else arguments["loc"]).tanh()
        action = ((self.high + self.low) / 2 + (self.high - self.low) / 2 * unit).clamp(self.low, self.high)
        return action if explore else action.clamp(*self.bounds)


def _draw(loc: Tensor, scale: Tensor) -> Tensor:
    return loc.addcmul(scale, torch.randn_like(loc))


def _is_bounded(low: Tensor, high: Tensor) -> Tensor:
    return (low > -_NO_BOUND) & (high < _NO_BOUND)


def _is_range(low: Tensor, high: Tensor) -> Tensor:
    return _is_bounded(low, high) & (low < high)


def make_head(spec: specs.TensorSpec, features: int, *, tanh: bool) -> Head:
    """Build the head for an action's `spec`, which has no batch or agent dimension."""
    device, spec = spec.device or torch.device("cpu"), spec.to("cpu")
    if type(spec) is specs.OneHot:
        return OneHotHead(features, torch.full(spec.shape[:-1], spec.n))
    if isinstance(spec, specs.MultiCategorical):
        return ChoiceHead(features, spec.nvec.expand(spec.shape))
    if isinstance(spec, specs.Categorical):
        return ChoiceHead(features, torch.full(spec.shape, 2 if isinstance(spec, specs.Binary) else spec.n))
    if isinstance(spec, specs.BoundedContinuous):
        low, high = (widen(bound).expand(spec.shape).clone() for bound in (spec.space.low, spec.space.high))
        squashes = tanh and bool(_is_range(low, high).any())
        return (TanhHead if squashes else NormalHead)(features, low, high, device=device)
    if isinstance(spec, specs.UnboundedContinuous):
        endless = widen(torch.full(spec.shape, math.inf, dtype=spec.dtype))
        return NormalHead(features, -endless, endless, device=device)
    raise ValueError(
        f"There is no policy head for a {type(spec).__name__} action. Make each part a Categorical, "
        "MultiCategorical, OneHot or Binary, or a floating-point Bounded or Unbounded."
    )
