"""The metrics of an epoch, from those of its optimiser steps."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def summarize(steps: Sequence[Mapping[str, Tensor]], weights: Tensor | None = None) -> dict[str, Tensor]:
    """Each metric's mean; but the sum of a ``num_*``, and the extreme of a ``max_*`` or ``min_*``.

    With `weights` the means are weighted, and the zeros of a step without weight are no data.
    """
    columns = {name: torch.stack([step[name] for step in steps]) for name in sorted(steps[0])}
    return {name: _summary(name.partition("_")[0], column, weights) for name, column in columns.items()}


def _summary(kind: str, column: Tensor, weights: Tensor | None) -> Tensor:
    if kind == "num":
        return column.sum()
    if kind not in ("max", "min"):
        return column.mean() if weights is None else (column * weights).sum() / weights.sum().clamp_min(1)
    if weights is not None:
        column = column.where(weights > 0, column.gather(0, weights.float().argmax(0, keepdim=True)))
    return column.max() if kind == "max" else column.min()
