"""Surrogates: each gives the gain that the policy maximises at each decision.

In the formulas, r is the ratio, A is the advantage, and sg stops the gradient.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from objectives._utils.checks import Range, Scalar, check_bound, check_number, check_range
from objectives._utils.numerics import bound, clamp_log_ratio, outside, sides, wide
from objectives._utils.settings import Settings
from objectives.functional.protocol import PolicyInputs, Surrogate


@dataclass
class Reinforce(Settings):
    """The score-function surrogate, A·log π (Williams, 1992). It needs no old log-prob."""

    def __call__(self, step: PolicyInputs) -> Surrogate:
        return Surrogate(gain=step.advantage * step.log_prob)


@dataclass
class Clip(Settings):
    """PPO's min(r·A, clip(r)·A) (Schulman et al., 2017).

    Attributes:
        eps: How far the ratio may go from 1, or a pair `(below, above)`. `None` is the plain r·A.
        dual: Where A < 0, the gain is at least `dual`·A (Ye et al., 2020).
        max_ratio: Caps r first, which bounds the loss where A < 0.

    Examples:
        >>> import torch, objectives as o
        >>> ratio, advantage = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-1.0, 1.0, 1.0])
        >>> step = o.PolicyInputs(ratio.log(), ratio.log(), ratio, advantage, torch.mean)
        >>> o.Clip(0.2)(step).gain
        tensor([-0.8000,  1.0000,  1.2000])
    """

    eps: Range = 0.2
    _: KW_ONLY
    dual: Scalar | None = None
    max_ratio: Scalar | None = None

    def __post_init__(self) -> None:
        check_eps(self.eps)
        check_bound("dual", self.dual, above=1)
        check_bound("max_ratio", self.max_ratio, above=1)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        ratio, advantage = bound(step.ratio, None, self.max_ratio), step.advantage
        # The clipped branch only wins where the clip binds, so it needs no gradient.
        clipped = clip_ratio(ratio.detach(), self.eps)
        free, held = ratio * advantage, clipped * advantage
        gain = torch.where(held < free, held, free)
        if self.dual is not None:
            floor = self.dual * advantage
            gain = torch.where((advantage < 0) & (gain < floor), floor, gain)
        return Surrogate(gain, clipped != step.ratio)


def check_eps(eps: Range) -> None:
    check_range("The clip range eps", eps)
    known = [float(side) for side in sides(eps) if side is not None and getattr(side, "is_cpu", True)]
    if len(known) == 2 and 0.5 <= known[0] < 1 < known[1] <= 2:
        raise ValueError(
            f"The clip range {eps} looks like the ratio's bounds, but it must hold their distances from 1. "
            f"Write ({1 - known[0]:.3g}, {known[1] - 1:.3g}). For no bound on one side, pass None there."
        )


def clip_ratio(ratio: Tensor, eps: Range) -> Tensor:
    below, above = sides(eps)
    return bound(
        ratio, None if below is None else 1 - wide(below), None if above is None else 1 + wide(above)
    )


@dataclass
class CISPO(Settings):
    """sg(clip(r))·A·log π (MiniMax, 2025): a clipped token keeps its gradient, at a bounded weight.

    Attributes:
        eps: How far the weight may go from 1, or a pair `(below, above)`. `None` is unbounded.
    """

    eps: Range

    def __post_init__(self) -> None:
        check_eps(self.eps)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        weight = clip_ratio(step.ratio.detach(), self.eps)
        return Surrogate(weight * step.advantage * step.log_prob, weight != step.ratio)


def _total_variation(old: Tensor, live: Tensor) -> Tensor:
    return (live.exp() - old.exp()).abs()


def _binary_kl(old: Tensor, live: Tensor) -> Tensor:
    # A likely token's log-prob rounds to 0, which would leave nothing for the others.
    old_rest, live_rest = (-old.expm1()).clamp_min(1e-8), (-live.expm1()).clamp_min(1e-8)
    return old.exp() * (old - live) + old_rest * (old_rest / live_rest).log()


_DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"tv": _total_variation, "kl": _binary_kl}


@dataclass
class DPPO(Settings):
    """sg(r)·A·log π, or 0 where π has moved the way A pushes by more than `delta` (Qi et al., 2026).

    A clip on the ratio holds rare tokens too tightly and likely ones too loosely. This needs probabilities,
    not densities: tokens or other discrete actions. `clip_fraction` is the share that is blocked.

    Attributes:
        delta: The largest divergence, or a pair `(below, above)` for a probability that fell or rose.
        divergence: With p live and q old, `"tv"` is |p - q| and `"kl"` is KL(Bernoulli(q) ‖ Bernoulli(p)).
        max_weight: Caps r. The token keeps its gradient.
    """

    delta: Range = 0.15
    _: KW_ONLY
    divergence: str = "tv"
    max_weight: Scalar | None = None

    _choices: ClassVar = {"divergence": _DIVERGENCES}

    def __post_init__(self) -> None:
        check_range("delta", self.delta)
        check_bound("max_weight", self.max_weight, above=0)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        old, live, (below, above) = step.old_log_prob, step.log_prob.detach(), sides(self.delta)
        moved = _DIVERGENCES[self.divergence](old, live)
        blocked = torch.where(
            step.advantage > 0,
            (live > old) & outside(moved, None, above),
            (live < old) & outside(moved, None, below),
        )
        weight = bound(step.ratio.detach(), None, self.max_weight).masked_fill(blocked, 0)
        return Surrogate(weight * step.advantage * step.log_prob, blocked)


@dataclass
class GMPO(Settings):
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
class SAPO(Settings):
    """A·(4/τ)·sigmoid(τ·(r - 1)), a soft gate in place of the clip (Gao et al., 2025).

    Attributes:
        tau_pos: τ where A > 0.
        tau_neg: τ where A ≤ 0.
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


@dataclass(kw_only=True)
class VESPO(Settings):
    """sg(w^k·exp(λ·(1 - w)))·A·log π, where w is the product of a sequence's ratios (Shen et al., 2026).

    The weight is 1 at w = 1, and fades for a sequence that has become much likelier or much less likely.

    Attributes:
        k_pos: k where A ≥ 0.
        lambda_pos: λ where A ≥ 0.
        k_neg: k where A < 0.
        lambda_neg: λ where A < 0.
    """

    k_pos: Scalar = 2.0
    lambda_pos: Scalar = 3.0
    k_neg: Scalar = 3.0
    lambda_neg: Scalar = 2.0

    def __post_init__(self) -> None:
        check_number("k_pos", self.k_pos)
        check_number("k_neg", self.k_neg)
        check_number("lambda_pos", self.lambda_pos, above=0)
        check_number("lambda_neg", self.lambda_neg, above=0)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        log_w = clamp_log_ratio(step.sequence_sum(step.log_ratio.detach()))
        excess = log_w.expm1()
        log_weight = torch.where(
            step.advantage >= 0,
            self.k_pos * log_w - self.lambda_pos * excess,
            self.k_neg * log_w - self.lambda_neg * excess,
        )
        return Surrogate(log_weight.exp() * step.advantage * step.log_prob)
