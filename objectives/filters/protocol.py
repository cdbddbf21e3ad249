"""A filter is a function from a batch and its valid decisions to a `FilterOutput`."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from objectives.batch.metrics import Metric
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView


@dataclass
class FilterOutput:
    """The output of a filter.

    Attributes:
        keep: False at the decisions to drop. It broadcasts against them. `None` keeps them all.
        metrics: What to report, by name.
    """

    keep: Tensor | None
    metrics: dict[str, Metric] = field(default_factory=dict)


class Filter(Protocol):
    """Chooses decisions to drop. It reads only stored entries, so that counting a batch runs no network.

    A filter may also have `reads(layout)` and `reports`, which feed the loss's `in_keys` and `out_keys`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def short(view, valid):
        ...     return o.FilterOutput(valid.lengths() <= 1)
        >>> batch = TensorDict(token_mask=[[1, 1], [1, 0]], batch_size=[2])
        >>> o.grpo(None, filters=[short]).count(batch).decisions
        tensor(1)
    """

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        """Choose among `valid`, the decisions that the mask and the earlier filters have left."""
