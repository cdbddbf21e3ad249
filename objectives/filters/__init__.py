"""Filters take samples out of the loss. Unlike masked samples, these still count in the advantages."""

from objectives.filters.drop import Drop
from objectives.filters.log_prob_error import LogProbError
from objectives.filters.protocol import Filter, FilterOutput

__all__ = ["Drop", "Filter", "FilterOutput", "LogProbError"]
