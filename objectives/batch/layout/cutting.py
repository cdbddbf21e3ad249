"""Cutting rows of tokens into parts that hold little padding."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor


def cut_rows(
    batch: TensorDictBase, used: Tensor, size: int | None, budget: int | None
) -> list[TensorDictBase]:
    """Runs of rows, each without the leading and trailing columns that none of its rows has `used`."""
    size, width = size or len(batch), used.shape[1]
    columns = torch.arange(width, device=used.device)
    spans = [torch.where(used, columns, width).amin(1), torch.where(used, columns + 1, 0).amax(1)]
    runs, start, left, right = [], 0, width, 0
    for row, (first, end) in enumerate(torch.stack(spans, 1).tolist()):
        rows, wide = row - start + 1, max(right, end) - min(left, first)
        if row > start and (rows > size or (budget is not None and rows * wide > budget)):
            runs.append((row - start, left, right))
            start, left, right = row, first, end
        left, right = min(left, first), max(right, end)
    runs.append((len(batch) - start, left, right))
    parts = batch.split([rows for rows, _, _ in runs])  # unlike slices, these share one backward pass
    return [_trim(part, width, left, right) for part, (_, left, right) in zip(parts, runs, strict=True)]


def _trim(part: TensorDictBase, width: int, left: int, right: int) -> TensorDictBase:
    if left >= right or right - left == width:  # all padding, or none
        return part
    # Two columns at least, or an entry per token would look like one per sample.
    left = max(min(left, right - 2), 0)
    right = max(right, left + 2)

    def columns(entry: Any) -> Any:
        per_token = isinstance(entry, Tensor | TensorDictBase) and entry.shape[1:2] == (width,)
        if per_token:
            return entry[:, left:right]
        return entry.apply(columns, call_on_nested=True) if isinstance(entry, TensorDictBase) else entry

    return columns(part)
