"""A smooth weight on each sequence's score function."""

from dataclasses import dataclass

import torch

from objectives._utils.checks import Scalar, check_number
from objectives._utils.numerics import clamp_log_ratio
from objectives._utils.settings import Settings
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass(kw_only=True)
class VESPO(Settings):
    """sg(w^k·exp(λ·(1 - w)))·A·log π, where w is the product of a sequence's ratios (Shen et al., 2026).

    The weight is 1 at w = 1, and fades for a sequence that has become much likelier or much less likely.

    Attributes:
        k_pos: k where A ≥ 0.
        lambda_pos: λ there.
        k_neg: k where A < 0.
        lambda_neg: λ there.

    Examples:
        >>> from objectives import Objective, PolicyTerm, Tokens
        >>> loss = Objective(None, terms=[PolicyTerm(VESPO())], layout=Tokens())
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
