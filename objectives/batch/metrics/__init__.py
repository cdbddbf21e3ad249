"""Metrics that merge exactly: each is a few statistics, a rule to combine them, and a formula."""

from objectives.batch.metrics.base import KINDS, Metric, Nothing, Sum
from objectives.batch.metrics.extremes import Max, Min, Setting
from objectives.batch.metrics.means import EffectiveSampleSize, ExplainedVariance, Mean, moments

__all__ = [
    "KINDS",
    "EffectiveSampleSize",
    "ExplainedVariance",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "Nothing",
    "Setting",
    "Sum",
    "moments",
]
