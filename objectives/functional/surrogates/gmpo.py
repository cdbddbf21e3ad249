"""A geometric mean of clipped ratios."""

from dataclasses import dataclass

import torch

from objectives._utils.checks import Range, check_range
from objectives._utils.numerics import bound, sides
from objectives._utils.settings import Settings
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass
class GMPO(Settings):
    """A times the geometric mean of a sequence's pessimistically clipped ratios (Zhao et al., 2025).

    Attributes:
        log_eps: How far a log-ratio may go from 0, or a pair `(below, above)`.

    Examples:
        >>> import torch, objectives as o
        >>> ratio, advantage = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-1.0, 1.0, 1.0])
        >>> step = o.PolicyInputs(ratio.log(), ratio.log(), ratio, advantage, torch.mean)
        >>> o.GMPO(0.4)(step).gain
        tensor([-1.,  1.,  1.])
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
