"""Metrics that merge exactly: each is a few statistics, a rule to combine them, and a formula."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from objectives.selection import Selection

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

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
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

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return [valid.sum(values)]


@dataclass
class Nothing(Sum):
    """A count that is known to be 0."""

    values: Any = 0

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return [values]


class Mean(Metric):
    """The mean, and 0 of nothing. Of booleans, a share."""

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return [valid.mean(values), valid.count()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        """Each row is some means and then their count."""
        means, counts = parts[:, :-1], parts[:, -1:]
        return torch.cat([(means * counts).sum(0) / counts.sum().clamp_min(1), counts.sum(0)])


class Max(Metric):
    """The largest value, and 0 of nothing."""

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return [torch.where(valid.dense(values.device), values, -torch.inf).max()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        return parts.amax(0)

    @staticmethod
    def _value(stats: list) -> Tensor:
        return stats[0].masked_fill(stats[0] == -torch.inf, 0)


class Min(Max):
    """The smallest value, and 0 of nothing."""

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return super()._measure(-values, valid)

    @staticmethod
    def _value(stats: list) -> Tensor:
        return 0 - Max._value(stats)


class Setting(Metric):
    """One number that does not depend on the batch, such as a coefficient."""

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return [values.clone()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        return parts[0]


class EffectiveSampleSize(Mean):
    """mean(w)² / mean(w²) of importance weights: 1 when all are equal, near 0 when one dominates."""

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        return [valid.mean(values), valid.mean(values * values), valid.count()]

    @staticmethod
    def _value(stats: list) -> Tensor:
        mean, square, _ = stats
        return mean * mean / square.clamp_min(1e-30)


@dataclass(kw_only=True)
class ExplainedVariance(Metric):
    """1 - var(values) / var(target), where the values are errors; 0 if no target varies."""

    target: Tensor

    def _measure(self, values: Tensor, valid: Selection) -> Statistics:
        error, target = valid._moments(values), valid._moments(self.target)
        return [error[0], target[0], error[1], target[1], valid.count()]

    @staticmethod
    def _combine(parts: Tensor) -> Tensor:
        # A part's variance about the whole's mean is its own, plus its mean's offset squared.
        offsets = parts[:, 2:4] - Mean._combine(parts)[2:4]
        return Mean._combine(torch.cat([parts[:, :2] + offsets * offsets, parts[:, 2:]], 1))

    @staticmethod
    def _value(stats: list) -> Tensor:
        unexplained, variance, _, mean, _ = stats
        # Equal targets leave a variance of rounding errors, which must not be divided by.
        noise = mean * (8 * torch.finfo(mean.dtype).eps)
        return ((variance - unexplained) / variance).masked_fill(variance <= noise * noise, 0)
