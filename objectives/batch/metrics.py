"""Metrics that merge exactly. Each has a few statistics, a rule to combine them, and a formula."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from objectives._utils.numerics import like
from objectives.batch.selection import Selection, at_least_one

KINDS: "dict[str, type[Metric]]" = {}
"""Every kind of metric, by the name under which an output carries its statistics."""


@dataclass
class Metric:
    """Values to report, without gradient.

    Attributes:
        values: One per decision.
        over: The decisions to summarise. By default, all that are trained on.
    """

    kind: ClassVar[str]
    values: Tensor
    over: Selection | None = None

    def __init_subclass__(cls) -> None:
        cls.kind = f"{cls.__module__}.{cls.__qualname__}"
        KINDS[cls.kind] = cls

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        """Return the only statistic. A `Mean` has several, which `moments` computes instead."""
        return values

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        """Return the statistics of a whole batch. Each row of `parts` holds those of one part."""
        return parts.sum(0)

    @staticmethod
    def result(stats: list) -> Tensor:
        return stats[0]


class Sum(Metric):
    """Reports the sum of the values, or a count of booleans. Use it as you would `Mean`."""

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return valid.sum(values)


@dataclass
class Nothing(Sum):
    """A count that is known to be 0."""

    values: Any = 0

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return values


class Max(Metric):
    """Reports the largest value, or 0 if there is none. Use it as you would `Mean`."""

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return torch.where(valid.dense(values.device), values, -torch.inf).max()

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        return parts.amax(0)

    @staticmethod
    def result(stats: list) -> Tensor:
        return stats[0].masked_fill(stats[0] == -torch.inf, 0)


class Min(Max):
    """Reports the smallest value, or 0 if there is none. Use it as you would `Mean`."""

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
    """Reports the mean of the values, or 0 if there is none. The mean of booleans is a share.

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
        floor = mean.clamp(torch.finfo(mean.dtype).tiny, torch.inf)
        return mean / floor.addcdiv(variance, floor)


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
        spread = variance.addcmul(mean, mean, value=-((8 * torch.finfo(mean.dtype).eps) ** 2))
        return ((variance - unexplained) / variance).masked_fill(spread <= 0, 0)


def moments(metrics: dict[str, Mean], valid: Selection, dtype: torch.dtype) -> dict[str, list]:
    """Compute the statistics of several means over one selection, in a few kernels for all of them."""
    columns, ends = [], [0]
    for metric in metrics.values():
        for column in metric._columns():
            column = column if column.dtype is dtype else column.to(dtype)  # mixed dtypes stack slowly
            columns.append(column if column.shape == valid.shape else column.expand(valid.shape))
        ends.append(len(columns))
    table, count = torch.stack(columns), valid.count()
    # Only kernels that the loss has just run: at this size, fetching another one's code costs more than it.
    dims, divisor = tuple(range(1, table.ndim)), like(at_least_one(count), table)
    means = _only(valid, table).sum(dims, keepdim=True) / divisor
    centred = _only(valid, table - means)
    mean, variance = means.view(-1).unbind(), ((centred * centred).sum(dims) / divisor).unbind()
    return {
        name: [*mean[a:b], *variance[a:b], count] for name, a, b in zip(metrics, ends, ends[1:], strict=False)
    }


def _only(valid: Selection, table: Tensor) -> Tensor:
    return table if valid.mask is None else torch.where(valid.mask, table, 0)
