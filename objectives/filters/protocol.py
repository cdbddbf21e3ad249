"""What a filter is."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from objectives.batch.metrics import Metric
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView


@dataclass
class FilterOutput:
    """What a filter gives back.

    Attributes:
        keep: False where decisions leave the loss; it broadcasts against them. `None` keeps all.
        metrics: What to report, by name.
    """

    keep: Tensor | None
    metrics: dict[str, Metric] = field(default_factory=dict)


class Filter(Protocol):
    """Decides from stored entries alone, so that a batch can be counted without running a network.

    A filter may also have `reads(layout)` and `reports`, which feed the loss's `in_keys` and `out_keys`.
    """

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        """Choose among `valid`, the decisions that the mask and the earlier filters have left."""
