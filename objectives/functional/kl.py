"""The KL penalty: its estimators, its clamps and its coefficient, for the loss and the reward alike."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from objectives._utils.checks import Scalar, check_bound, check_number, check_part
from objectives._utils.devices import moved_not_cast, precise
from objectives._utils.distributed import Group, sum_over, world_size
from objectives._utils.numerics import MAX_LOG_RATIO, clamp_log_ratio, widen, within
from objectives._utils.settings import Settings


def k3(log_ratio: Tensor) -> Tensor:
    """exp(d) - 1 - d. Both parts stop at the same d, or the gradient beyond it would point the wrong way."""
    return clamp_log_ratio(log_ratio).expm1() - log_ratio.clamp_max(MAX_LOG_RATIO)


# Each takes d = log b - log a at a sample of a (Schulman, "Approximating KL divergence", 2020).
_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda d: -d,
    "k2": lambda d: 0.5 * d * d,
    "k3": k3,
    "abs": lambda d: d.abs(),
}


@dataclass(frozen=True)
class Band:
    """RLlib's rule: times 1.5 above twice the target, times 0.5 below half of it.

    Called with `(measured, steps)`, it returns the factor for a `KL`'s coefficient.

    Examples:
        >>> Band(0.01)(0.03, steps=1)
        1.5
    """

    target: float

    def __post_init__(self) -> None:
        check_number("target", self.target, above=0)

    def __call__(self, measured: float, steps: float) -> float:
        return 1.5 if measured > 2 * self.target else 0.5 if measured < 0.5 * self.target else 1.0


@dataclass(frozen=True)
class Proportional:
    """Times 1 + clip(measured / target - 1, ±0.2) · steps / horizon (Ziegler et al., 2019).

    One update counts as a horizon at most, so that the coefficient keeps its sign.

    Called with `(measured, steps)`, it returns the factor for a `KL`'s coefficient.

    Examples:
        >>> Proportional(0.01, horizon=100)(0.03, steps=50)
        1.1
    """

    target: float
    horizon: float

    def __post_init__(self) -> None:
        check_number("target", self.target, above=0)
        check_number("horizon", self.horizon, above=0)

    def __call__(self, measured: float, steps: float) -> float:
        error = min(max(measured / self.target - 1, -0.2), 0.2)
        return 1 + error * min(steps / self.horizon, 1)


class KL(Settings, nn.Module):
    """A KL penalty. Give the same object to a loss and to an advantage module, and they agree.

    Args:
        coef: The coefficient, kept in the buffer `coef`, which no cast of the module narrows. A tensor
            is followed as you change it in place; with `adapt` it only gives the first value.
        estimator: With d = log b - log a: `"k1"` is -d, `"k2"` d²/2, `"k3"` exp(d) - 1 - d and `"abs"` |d|.
            `"exact"` uses the stored distributions and no clamp.
        input_clamp: Bounds d on both sides.
        output_clamp: Bounds the estimate on both sides.
        adapt: `Band`, `Proportional`, or any function from `(measured, steps)` to a factor.

    Examples:
        >>> import torch
        >>> kl = KL(0.1, estimator="k1", adapt=Band(0.01))
        >>> kl(torch.tensor([-1.0]), torch.tensor([-1.5]))
        tensor([0.5000])
        >>> kl.update(0.5)
        >>> round(kl.coef.item(), 6)
        0.15
    """

    coef: Tensor
    _choices: ClassVar = {"estimator": (*_ESTIMATORS, "exact")}

    def __init__(
        self,
        coef: Scalar,
        *,
        estimator: str = "k3",
        input_clamp: Scalar | None = 20.0,
        output_clamp: Scalar | None = 10.0,
        adapt: Callable[[float, float], float] | None = None,
    ) -> None:
        super().__init__()
        check_number("coef", coef)
        check_bound("input_clamp", input_clamp, above=0)
        check_bound("output_clamp", output_clamp, above=0)
        if adapt is not None:
            check_part("adapt", adapt, "Band(target) or Proportional(target, horizon)")
            check_number("An adaptive coef, which only changes by factors,", coef, above=0)
        self.estimator = estimator
        self.input_clamp = input_clamp
        self.output_clamp = output_clamp
        self.adapt = adapt
        self._scheduled = isinstance(coef, Tensor) and adapt is None
        own = precise(coef).clone()
        self.register_buffer("coef", coef if isinstance(coef, Tensor) and self._scheduled else own)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Estimate KL(a ‖ b), unscaled, from both policies' log-probs of samples of `a`."""
        return within(self.unclamped(a, b), self.output_clamp)

    def unclamped(self, a: Tensor, b: Tensor) -> Tensor:
        """The estimate before `output_clamp`."""
        if self.estimator == "exact":
            raise ValueError('estimator="exact" needs distributions, not log-probs. Use "k3" here.')
        if a.shape != b.shape:
            raise ValueError(
                f"The log-probs have shapes {list(a.shape)} and {list(b.shape)}, but must agree."
            )
        return _ESTIMATORS[self.estimator](within(widen(b) - a, self.input_clamp))

    def update(self, measured: Scalar, *, steps: float = 1, process_group: Group = None) -> None:
        """Adapt the coefficient. Call it once per rollout; nothing else changes it.

        Args:
            measured: The KL that the loss reported. A non-finite one is ignored with a warning.
            steps: How much of `Proportional`'s horizon the rollout was.
            process_group: The ranks whose measurements are averaged, so that their coefficients stay equal.
        """
        check_number("steps", steps)
        if isinstance(measured, Mapping):
            raise ValueError('measured must be one number, not the whole output. Pass out["kl"].')
        mine = precise(measured).detach()
        if mine.numel() != 1:
            raise ValueError(f"measured has shape {list(mine.shape)}, but must be one number. Take its mean.")
        if self.adapt is None:
            return
        value = sum_over(mine, process_group).item() / world_size(process_group)
        if math.isfinite(value):
            self.coef.mul_(self.adapt(value, steps))
        else:
            warnings.warn(f"The measured KL is {value}; the coefficient stays as it is.", stacklevel=2)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "coef" and not isinstance(value, Tensor):  # in place, so that a compiled loss follows
            check_number("coef", value)
            self.coef.fill_(value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"estimator={self.estimator!r}, adapt={self.adapt}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In half precision, small factors would round away. A scheduled tensor stays its owner's.
        if not self._scheduled:
            self.coef = moved_not_cast(self.coef, fn)
        return self
