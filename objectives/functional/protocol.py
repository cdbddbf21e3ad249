"""A surrogate is a function from `PolicyInputs` to `Surrogate`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class PolicyInputs:
    """The input of a surrogate. Each tensor has one number per decision.

    A surrogate that uses neither the ratio nor `old_log_prob` needs no old log-prob in the batch.

    Attributes:
        log_prob: The live joint log-prob.
        log_ratio: The live log-prob minus the old one, clamped to ±20.
        ratio: The exponential of `log_ratio`.
        advantage: The advantage, without gradient.
        sequence_mean: Averages a tensor over the valid decisions of each sequence, and keeps its shape.
        old_log_prob: The joint log-prob before the update, without gradient.
        sequence_sum: Like `sequence_mean`, for the sum.
    """

    log_prob: Tensor
    log_ratio: Tensor
    ratio: Tensor
    advantage: Tensor
    sequence_mean: Callable[[Tensor], Tensor]
    old_log_prob: Tensor = None  # type: ignore[assignment]  # a loss always gives these two
    sequence_sum: Callable[[Tensor], Tensor] = None  # type: ignore[assignment]


@dataclass
class Surrogate:
    """The output of a surrogate.

    Attributes:
        gain: The number to maximise at each decision.
        clipped: True where the ratio was out of range. Its mean is reported as `clip_fraction`.
        metrics: Other values to report, by name, each in a `Mean`, `Sum`, `Max` or `Min`. To have them in the
            loss's `out_keys`, list their names in the surrogate's attribute `reports`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def squared(step):
        ...     return o.Surrogate(step.advantage * step.ratio - (step.ratio - 1) ** 2)
        >>> batch = TensorDict(log_prob=[0.0], old_log_prob=[0.0], advantage=[2.0], batch_size=[1])
        >>> o.Objective(None, terms=[o.PolicyTerm(squared)])(batch)["total"]
        tensor(-2.)
    """

    gain: Tensor
    clipped: Tensor | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
