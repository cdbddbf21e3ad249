"""No push away from the sequences that the policy has left already."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key, as_key
from objectives._utils.settings import Settings
from objectives.batch.layout import Layout
from objectives.scoring.decisions import Decisions


@dataclass
class OffPolicyMask(Settings):
    """A correction that is 0 where A < 0 and the sequence has drifted, and 1 elsewhere (DeepSeek-AI, 2025).

    The drift is the sequence's mean of the old log-prob less the live one. Unlike a filter, it leaves the
    tokens in the denominators and in the other terms.

    Attributes:
        threshold: The largest drift that is kept, in nats per decision.
        against: `"old"`, or `"generation"` for the log-prob that the sampler saw.
        advantage: The key in place of the layout's, if the `PolicyTerm` has one.

    Examples:
        >>> from objectives import Correction, grpo
        >>> loss = grpo(None, correction=[Correction(max_weight=2.0), OffPolicyMask(0.5)])
    """

    threshold: Scalar
    _: KW_ONLY
    against: str = "old"
    advantage: Key | None = None

    _choices: ClassVar = {"against": ("old", "generation")}

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold)
        vars(self)["advantage"] = None if self.advantage is None else as_key("advantage", self.advantage)

    def reads(self, layout: Layout) -> list[Key]:
        sampled = [] if self.against == "old" else [layout.generation_log_prob]
        return [self.advantage or layout.advantage, *sampled]

    def __call__(self, step: Decisions) -> Tensor:
        layout = step.layout
        then = step.old_log_prob if self.against == "old" else step.read_log_prob(layout.generation_log_prob)
        drift = step.sequence_mean(then - step.log_prob.detach())
        masked = (step.read(self.advantage or layout.advantage) < 0) & (drift > self.threshold)
        return torch.where(drift.isnan(), drift, ~masked)  # a comparison alone would hide a NaN
