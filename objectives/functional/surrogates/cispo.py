"""A clipped weight on the score function."""

from dataclasses import dataclass

from objectives._utils.checks import Range
from objectives._utils.settings import Settings
from objectives.functional.surrogates.clip import check_eps, clip_ratio
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass
class CISPO(Settings):
    """sg(clip(r))·A·log π (MiniMax, 2025): a clipped token keeps its gradient, at a bounded weight.

    Attributes:
        eps: How far the weight may go from 1, or a pair `(below, above)`. `None` is unbounded.

    Examples:
        >>> import torch, objectives as o
        >>> ratio, advantage = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-1.0, 1.0, 1.0])
        >>> step = o.PolicyInputs(ratio.log(), ratio.log(), ratio, advantage, torch.mean)
        >>> o.CISPO(0.2)(step).gain
        tensor([0.5545, 0.0000, 0.8318])
    """

    eps: Range

    def __post_init__(self) -> None:
        check_eps(self.eps)

    def __call__(self, step: PolicyInputs) -> Surrogate:
        weight = clip_ratio(step.ratio.detach(), self.eps)
        return Surrogate(weight * step.advantage * step.log_prob, weight != step.ratio)
