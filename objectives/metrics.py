"""Metrics that merge exactly: each is a few statistics, a rule to combine them, and a formula."""

from dataclasses import dataclass

import torch
from torch import Tensor

from objectives.selection import Selection, at_least_one

Statistics = list[Tensor | int]


@dataclass
class Metric:
    """Values to report, without gradient.

    Attributes:
        values: One per decision.
        over: What to summarise them over, if not the valid decisions.
    """

    values: Tensor
    over: Selection | None = None

    def _measure(self, valid: Selection) -> Statistics:
        raise NotImplementedError

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        """The statistics of a whole batch from those of its parts, which are the rows of `parts`."""
        return parts.sum(0)

    @staticmethod
    def _value(stats: list) -> Tensor:
        return stats[0]


class Sum(Metric):
    """The sum. Of booleans, a count."""

    def _measure(self, valid: Selection) -> Statistics:
        return [valid.sum(self.values)]


class Mean(Metric):
    """The mean, and 0 of nothing. Of booleans, a share."""

    def _measure(self, valid: Selection) -> Statistics:
        return [valid.sum(self.values), valid.count()]

    @staticmethod
    def _value(stats: list) -> Tensor:
        return stats[0] / at_least_one(stats[1])


class Max(Metric):
    """The largest value, and 0 of nothing."""

    def _measure(self, valid: Selection) -> Statistics:
        return [torch.where(valid.dense(self.values.device), self.values, -torch.inf).max()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        return parts.amax(0)

    @staticmethod
    def _value(stats: list) -> Tensor:
        return stats[0].masked_fill(stats[0] == -torch.inf, 0)


class Min(Max):
    """The smallest value, and 0 of nothing."""

    def _measure(self, valid: Selection) -> Statistics:
        return Max(-self.values)._measure(valid)

    @staticmethod
    def _value(stats: list) -> Tensor:
        return 0 - Max._value(stats)


class Setting(Metric):
    """One number that does not depend on the batch, such as a coefficient."""

    def _measure(self, valid: Selection) -> Statistics:
        return [self.values.clone()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        return parts[0]


class EffectiveSampleSize(Metric):
    """mean(w)² / mean(w²) of importance weights: 1 when all are equal, near 0 when one dominates."""

    def _measure(self, valid: Selection) -> Statistics:
        weights = valid.blank(self.values)
        return [weights.sum(), (weights * weights).sum(), valid.count()]

    @staticmethod
    def _value(stats: list) -> Tensor:
        total, squares, count = stats
        return total * total / (squares * count).clamp_min(torch.finfo(total.dtype).tiny)


class ExplainedVariance(Metric):
    """1 - var(error) / var(target), from the two stacked along a last dimension; 0 if no target varies."""

    def _measure(self, valid: Selection) -> Statistics:
        pairs = valid.blank(self.values).reshape(-1, 2)
        count = valid.count()
        mean = pairs.sum(0) / at_least_one(count)
        spread = valid.blank(self.values - mean).reshape(-1, 2)
        return [count, *mean.unbind(), *(spread * spread).sum(0).unbind()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        counts, means, squares = parts[:, :1], parts[:, 1:3], parts[:, 3:]
        mean = (counts * means).sum(0) / counts.sum().clamp_min(1)
        return torch.cat([counts.sum(0), mean, (squares + counts * (means - mean) ** 2).sum(0)])

    @staticmethod
    def _value(stats: list) -> Tensor:
        count, _, mean, unexplained, total = stats
        # Equal targets leave a variance of rounding errors, which must not be divided by.
        noise = (mean * (8 * torch.finfo(mean.dtype).eps)) ** 2 * count
        return (1 - unexplained / total).masked_fill(total <= noise, 0)
