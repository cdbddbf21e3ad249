"""The plain score function."""

from dataclasses import dataclass

from objectives._utils.settings import Settings
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass
class Reinforce(Settings):
    """The score-function surrogate, A·log π (Williams, 1992). It needs no old log-prob.

    Examples:
        >>> import torch, objectives as o
        >>> ratio, advantage = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-1.0, 1.0, 1.0])
        >>> step = o.PolicyInputs(ratio.log(), ratio.log(), ratio, advantage, torch.mean)
        >>> o.Reinforce()(step).gain
        tensor([0.6931, 0.0000, 0.6931])
    """

    def __call__(self, step: PolicyInputs) -> Surrogate:
        return Surrogate(gain=step.advantage * step.log_prob)
