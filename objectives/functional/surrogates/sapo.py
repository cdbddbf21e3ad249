"""A soft gate on the ratio."""

from dataclasses import dataclass

import torch

from objectives._utils.checks import Scalar, check_number
from objectives._utils.settings import Settings
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass(kw_only=True)
class SAPO(Settings):
    """A·(4/τ)·sigmoid(τ·(r - 1)), a soft gate in place of the clip (Gao et al., 2025).

    Attributes:
        tau_pos: τ where A > 0.
        tau_neg: τ elsewhere.

    Examples:
        >>> import torch, objectives as o
        >>> ratio, advantage = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-1.0, 1.0, 1.0])
        >>> step = o.PolicyInputs(ratio.log(), ratio.log(), ratio, advantage, torch.mean)
        >>> o.SAPO()(step).gain
        tensor([-1.4159,  2.0000,  2.9242])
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
