"""Metrics that one value decides."""

import torch
from torch import Tensor

from objectives.batch.metrics.base import Metric
from objectives.batch.selection import Selection


class Max(Metric):
    """The largest value, and 0 of nothing.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def surrogate(step):
        ...     return o.Surrogate(step.log_prob, metrics={"mine": o.Max(step.advantage)})
        >>> batch = TensorDict(log_prob=[0.0, 0.0], advantage=[1.0, 3.0], batch_size=[2])
        >>> o.Objective(None, terms=[o.PolicyTerm(surrogate)])(batch)["mine"]
        tensor(3.)
    """

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return torch.where(valid.dense(values.device), values, -torch.inf).max()

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        return parts.amax(0)

    @staticmethod
    def result(stats: list) -> Tensor:
        return stats[0].masked_fill(stats[0] == -torch.inf, 0)


class Min(Max):
    """The smallest value, and 0 of nothing.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def surrogate(step):
        ...     return o.Surrogate(step.log_prob, metrics={"mine": o.Min(step.advantage)})
        >>> batch = TensorDict(log_prob=[0.0, 0.0], advantage=[1.0, 3.0], batch_size=[2])
        >>> o.Objective(None, terms=[o.PolicyTerm(surrogate)])(batch)["mine"]
        tensor(1.)
    """

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return super().measure(-values, valid)

    @staticmethod
    def result(stats: list) -> Tensor:
        return 0 - Max.result(stats)


class Setting(Metric):
    """One number that does not depend on the batch, such as a coefficient."""

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return values.clone()

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        return parts[0]
