"""Metrics that merge exactly: each is a few statistics, a rule to combine them, and a formula."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from objectives.batch.selection import Selection, at_least_one

KINDS: "dict[str, type[Metric]]" = {}
"""Every kind of metric, by the name under which an output carries its statistics."""


@dataclass
class Metric:
    """Values to report, without gradient.

    Attributes:
        values: One per decision.
        over: What to summarise them over, if not the valid decisions.
    """

    kind: ClassVar[str]
    values: Tensor
    over: Selection | None = None

    def __init_subclass__(cls) -> None:
        cls.kind = f"{cls.__module__}.{cls.__qualname__}"
        KINDS[cls.kind] = cls

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        """The one statistic of a metric that is not a `Mean`."""
        return values

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        """The statistics of a whole batch from those of its parts, which are the rows of `parts`."""
        return parts.sum(0)

    @staticmethod
    def result(stats: list) -> Tensor:
        return stats[0]


class Sum(Metric):
    """The sum. Of booleans, a count.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def surrogate(step):
        ...     return o.Surrogate(step.log_prob, metrics={"mine": o.Sum(step.advantage)})
        >>> batch = TensorDict(log_prob=[0.0, 0.0], advantage=[1.0, 3.0], batch_size=[2])
        >>> o.Objective(None, terms=[o.PolicyTerm(surrogate)])(batch)["mine"]
        tensor(4.)
    """

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return valid.sum(values)


@dataclass
class Nothing(Sum):
    """A count that is known to be 0."""

    values: Any = 0

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return values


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


class Mean(Metric):
    """The mean, and 0 of nothing. Of booleans, a share.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def surrogate(step):
        ...     return o.Surrogate(step.log_prob, metrics={"mine": o.Mean(step.advantage)})
        >>> batch = TensorDict(log_prob=[0.0, 0.0], advantage=[1.0, 3.0], batch_size=[2])
        >>> o.Objective(None, terms=[o.PolicyTerm(surrogate)])(batch)["mine"]
        tensor(2.)
    """

    # Its statistics, and its subclasses', are its columns' means, then their variances, then the count.
    def _columns(self) -> list[Tensor]:
        return [self.values]

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        (means, variances), counts = parts[:, :-1].chunk(2, 1), parts[:, -1:]
        shares = counts / counts.sum().clamp_min(1)
        mean = (shares * means).sum(0)
        # A part's variance about the whole's mean is its own, plus its mean's offset squared.
        variance = (shares * (variances + (means - mean) ** 2)).sum(0)
        return torch.cat([mean, variance, counts.sum(0)])


class EffectiveSampleSize(Mean):
    """mean(w)² / mean(w²) of importance weights: 1 when all are equal, near 0 when one dominates."""

    @staticmethod
    def result(stats: list) -> Tensor:
        mean, variance, _ = stats
        square = mean * mean
        return square / (square + variance).clamp_min(torch.finfo(mean.dtype).tiny)


@dataclass(kw_only=True)
class ExplainedVariance(Mean):
    """1 - var(values) / var(target), where the values are errors; 0 if no target varies."""

    target: Tensor

    def _columns(self) -> list[Tensor]:
        return [self.values, self.target]

    @staticmethod
    def result(stats: list) -> Tensor:
        _, mean, unexplained, variance, _ = stats
        # Equal targets leave a variance of rounding errors, which must not be divided by.
        noise = mean * (8 * torch.finfo(mean.dtype).eps)
        return ((variance - unexplained) / variance).masked_fill(variance <= noise * noise, 0)


def moments(metrics: dict[str, Mean], valid: Selection, dtype: torch.dtype) -> dict[str, list]:
    """The statistics of several means over one selection, in a few kernels for all of them."""
    columns, ends = [], [0]
    for metric in metrics.values():
        for column in metric._columns():
            column = column if column.dtype is dtype else column.to(dtype)  # mixed dtypes stack slowly
            columns.append(column if column.shape == valid.shape else column.expand(valid.shape))
        ends.append(len(columns))
    table, count = torch.stack(columns), valid.count()
    dims = tuple(range(1, table.ndim))
    if valid.mask is None:
        variances, means = torch.var_mean(table, dims, correction=0)
    else:
        means = torch.where(valid.mask, table, 0).sum(dims, keepdim=True) / at_least_one(count)
        variances = torch.where(valid.mask, table - means, 0).square().sum(dims) / at_least_one(count)
        means = means.flatten()
    mean, variance = means.unbind(), variances.unbind()
    return {
        name: [*mean[a:b], *variance[a:b], count] for name, a, b in zip(metrics, ends, ends[1:], strict=False)
    }
