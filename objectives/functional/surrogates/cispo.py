"""A clipped weight on the score function."""

from dataclasses import dataclass

from objectives._utils.checks import Range
from objectives.functional.surrogates.clip import check_eps, clip_ratio
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass
class CISPO:
    """sg(clip(r))·A·log π (MiniMax, 2025): a clipped token keeps its gradient, at a bounded weight."""

    eps: Range

    def __post_init__(self) -> None:
        check_eps(self.eps)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        weight = clip_ratio(step.ratio.detach(), self.eps)
        return Surrogate(weight * step.advantage * step.log_prob, weight != step.ratio)
