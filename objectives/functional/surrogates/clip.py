"""PPO's clipped surrogate."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from objectives._utils.checks import Range, Scalar, check_bound, check_range
from objectives._utils.numerics import bound, sides, wide
from objectives._utils.settings import Settings
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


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
