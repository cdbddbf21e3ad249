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

    Examples:
        >>> import objectives as o
        >>> def rewarded(view, valid):
        ...     missing = view.number(view.layout.reward).isnan()
        ...     return o.FilterOutput(~missing, {"num_unrewarded": o.Sum(missing, valid.of_sequences())})
        >>> loss = o.grpo(None, filters=[rewarded])
    """

    keep: Tensor | None
    metrics: dict[str, Metric] = field(default_factory=dict)


class Filter(Protocol):
    """Decides from stored entries alone, so that a batch can be counted without running a network.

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
