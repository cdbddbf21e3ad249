"""A trust region on the probability itself, in place of the ratio."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from objectives._utils.checks import Range, Scalar, check_bound, check_range
from objectives._utils.numerics import bound, outside, sides
from objectives._utils.settings import Settings
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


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

    Examples:
        >>> from objectives import Objective, PolicyTerm, Tokens
        >>> loss = Objective(None, terms=[PolicyTerm(DPPO(0.05, divergence="kl"))], layout=Tokens())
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
