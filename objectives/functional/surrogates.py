"""Surrogates: the gain that the policy maximises at each decision."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from objectives._utils.checks import Range, Scalar, check_bound, check_number, check_range, sides
from objectives._utils.numerics import bound


@dataclass
class PolicyInputs:
    """What a surrogate works from. Each tensor has one number per decision.

    Attributes:
        log_prob: The live joint log-prob.
        log_ratio: Live less old, clamped to ±20.
        ratio: Its exponential.
        advantage: A constant.
        sequence_mean: Averages a tensor over the valid decisions of each sequence, and keeps its shape.
    """

    log_prob: Tensor
    log_ratio: Tensor
    ratio: Tensor
    advantage: Tensor
    sequence_mean: Callable[[Tensor], Tensor]


@dataclass
class Surrogate:
    """What a surrogate gives back.

    Attributes:
        gain: To maximise, per decision.
        clipped: True where the ratio was out of range. Its mean is reported as `clip_fraction`.
    """

    gain: Tensor
    clipped: Tensor | None = None


@dataclass
class Clip:
    """PPO's min(r·A, clip(r)·A) (Schulman et al., 2017).

    Attributes:
        eps: How far the ratio may go from 1, or a pair `(below, above)`. `None` is the plain r·A.
        dual: Where A < 0, the gain is at least `dual`·A (Ye et al., 2020).
        max_ratio: Caps r first, which bounds the loss where A < 0.
    """

    eps: Range = 0.2
    _: KW_ONLY
    dual: Scalar | None = None
    max_ratio: Scalar | None = None

    def __post_init__(self) -> None:
        _check_eps(self.eps)
        check_bound("dual", self.dual, above=1)
        check_bound("max_ratio", self.max_ratio, above=1)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        ratio, advantage = bound(step.ratio, None, self.max_ratio), step.advantage
        # The clipped branch only wins where the clip binds, so it needs no gradient.
        clipped = _clip(ratio.detach(), self.eps)
        free, held = ratio * advantage, clipped * advantage
        gain = torch.where(held < free, held, free)
        if self.dual is not None:
            floor = self.dual * advantage
            gain = torch.where((advantage < 0) & (gain < floor), floor, gain)
        return Surrogate(gain, clipped != step.ratio)


@dataclass
class CISPO:
    """sg(clip(r))·A·log π (MiniMax, 2025): a clipped token keeps its gradient, at a bounded weight."""

    eps: Range

    def __post_init__(self) -> None:
        _check_eps(self.eps)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        weight = _clip(step.ratio.detach(), self.eps)
        return Surrogate(weight * step.advantage * step.log_prob, weight != step.ratio)


@dataclass
class GMPO:
    """A times the geometric mean of a sequence's pessimistically clipped ratios (Zhao et al., 2025).

    Attributes:
        log_eps: How far a log-ratio may go from 0, or a pair `(below, above)`.
    """

    log_eps: Range

    def __post_init__(self) -> None:
        check_range("log_eps", self.log_eps)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        below, above = sides(self.log_eps)
        floored = bound(step.log_ratio, None if below is None else -below, None)
        capped = bound(step.log_ratio, None, above)
        ratio = step.sequence_mean(torch.where(step.advantage > 0, capped, floored)).exp()
        return Surrogate(ratio * step.advantage, floored != capped)


@dataclass(kw_only=True)
class SAPO:
    """A·(4/τ)·sigmoid(τ·(r - 1)), a soft gate in place of the clip (Gao et al., 2025).

    Attributes:
        tau_pos: τ where A > 0.
        tau_neg: τ elsewhere.
    """

    tau_pos: Scalar = 1.0
    tau_neg: Scalar = 1.05

    def __post_init__(self) -> None:
        check_number("tau_pos", self.tau_pos, above=0)
        check_number("tau_neg", self.tau_neg, above=0)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        one = torch.ones_like(step.ratio)
        tau = torch.where(step.advantage > 0, one * self.tau_pos, one * self.tau_neg)
        return Surrogate(step.advantage * 4 / tau * torch.sigmoid(tau * (step.ratio - 1)))


@dataclass
class Reinforce:
    """The score-function surrogate, A·log π (Williams, 1992). It needs no old log-prob."""

    def __call__(self, step: PolicyInputs) -> Surrogate:
        return Surrogate(gain=step.advantage * step.log_prob)


def _check_eps(eps: Range) -> None:
    check_range("The clip range eps", eps)
    below, above = sides(eps)
    if isinstance(below, float) and isinstance(above, float) and 0.5 <= below < 1 < above < 2:
        warnings.warn(
            f"The clip range {eps} holds distances from 1, so the ratio may go up to {1 + above:g}. "
            f"If those are the bounds themselves, write ({1 - below:.3g}, {above - 1:.3g}).",
            stacklevel=4,
        )


def _clip(ratio: Tensor, eps: Range) -> Tensor:
    below, above = sides(eps)
    return bound(ratio, None if below is None else 1 - below, None if above is None else 1 + above)
