"""Importance weights for the gap between the policy that sampled and the one that is trained."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from objectives._utils.checks import Scalar, check_bound
from objectives._utils.keys import Key
from objectives._utils.numerics import bound, clamp_log_ratio, outside
from objectives._utils.settings import Settings
from objectives.batch.layout import Layout
from objectives.scoring.decisions import Decisions


@dataclass(kw_only=True)
class Correction(Settings):
    """Multiplies the policy term by the constant w = exp(old_log_prob - generation_log_prob).

    Called with a loss's `Decisions`, it returns w for each. Give it to a preset or a `PolicyTerm`.

    Attributes:
        level: `"action"` takes each decision's own w, `"sequence"` the product over its sequence, and
            `"geometric"` their geometric mean.
        mode: Beyond a bound, `"truncate"` clamps w and `"mask"` makes it 0. Denominators stay as they are.
        min_weight: The lower bound.
        max_weight: The upper bound.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> batch["generation_log_prob"] = torch.tensor([[-1.0, -4.0, 0.0], [-1.0, 0.0, 0.0]])
        >>> o.grpo(None, correction=o.Correction(max_weight=2.0))(batch)["total"]  # -(1 + 2 - 4) / 3
        tensor(0.3333)
    """

    level: str = "action"
    mode: str = "truncate"
    min_weight: Scalar | None = None
    max_weight: Scalar | None = None

    _choices: ClassVar = {"level": ("action", "sequence", "geometric"), "mode": ("truncate", "mask")}

    def __post_init__(self) -> None:
        low, high = self.min_weight, self.max_weight
        check_bound("min_weight", low)
        check_bound("max_weight", high, above=0)
        if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
            raise ValueError(f"min_weight={low} is over max_weight={high}. Swap them.")

    def reads(self, layout: Layout) -> list[Key]:
        return [layout.generation_log_prob]

    def __call__(self, step: Decisions) -> Tensor:
        gap = clamp_log_ratio(step.old_log_prob - step.read_log_prob(step.layout.generation_log_prob))
        if self.level == "sequence":
            gap = clamp_log_ratio(step.sequence_sum(gap))
        elif self.level == "geometric":
            gap = step.sequence_mean(gap)
        weight = gap.exp()
        if self.mode == "truncate":
            return bound(weight, self.min_weight, self.max_weight)
        return weight.masked_fill(outside(weight, self.min_weight, self.max_weight), 0)
