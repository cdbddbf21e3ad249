"""What a surrogate is: a function from `PolicyInputs` to `Surrogate`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class PolicyInputs:
    """What a surrogate works from. Each tensor has one number per decision.

    A surrogate that uses neither the ratio nor `old_log_prob` needs no old log-prob in the batch.

    Attributes:
        log_prob: The live joint log-prob.
        log_ratio: Live less old, clamped to ±20.
        ratio: Its exponential.
        advantage: A constant.
        sequence_mean: Averages a tensor over the valid decisions of each sequence, and keeps its shape.
        old_log_prob: The joint log-prob before the update, a constant.
        sequence_sum: Like `sequence_mean`, for the sum.

    Examples:
        >>> import torch, objectives as o
        >>> ratio, advantage = torch.tensor([1.5]), torch.tensor([2.0])
        >>> o.Clip(0.2)(o.PolicyInputs(ratio.log(), ratio.log(), ratio, advantage, torch.mean)).gain
        tensor([2.4000])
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
    """What a surrogate gives back.

    Attributes:
        gain: To maximise, per decision.
        clipped: True where the ratio was out of range. Its mean is reported as `clip_fraction`.
        metrics: What else to report, by name, each in a `Mean`, `Sum`, `Max` or `Min`. List the names in
            the surrogate's attribute `reports`, and the loss's `out_keys` has them.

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
