"""Gradient accumulation over micro-batches and ranks, with the result of one batch."""

import contextlib
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.checks import check_count
from objectives._utils.distributed import Group, rank, sum_over, world_size
from objectives.batch.layout import Layout, Tokens
from objectives.batch.view import BatchView
from objectives.loss.objective import unwrap
from objectives.loss.reduction import Totals


def accumulate(
    loss: Any,
    batch: TensorDictBase,
    *,
    micro_batch_size: int | None = None,
    max_tokens: int | None = None,
    process_group: Group = None,
) -> TensorDictBase:
    """Add the gradient of `batch` to the parameters, part by part, and return the whole's output.

    The batch is cut along dimension 0, so a recurrent one must be `[B, T]`. Parts of a token batch lose
    the leading and trailing columns that `attention_mask` calls padding in all their rows.

    Args:
        loss: An `Objective`, which may be compiled or wrapped in DDP. DDP then synchronises once.
        batch: This rank's share, of any size.
        micro_batch_size: The most rows in a part.
        max_tokens: The most rows times columns in a part. A row that is longer makes a part alone.
        process_group: The ranks that share the batch. Default: a DDP-wrapped loss's own group.
    """
    objective = unwrap(loss)
    process_group = process_group or getattr(loss, "process_group", None)
    parts = _cut(batch, objective.layout, micro_batch_size, max_tokens)

    # One all-reduce carries the counts and every rank's number of parts.
    counts = objective._counts(batch)
    message = torch.cat([counts, counts.new_zeros(world_size(process_group))])
    message[2 + rank(process_group)].fill_(len(parts))
    message = sum_over(message, process_group)
    totals = Totals(message[0], message[1], world_size(process_group))
    if process_group is not None:  # FSDP communicates in every part, so no rank may run fewer
        parts += [batch[:0]] * (int(message[2:].max()) - len(parts))

    outs = []
    for index, part in enumerate(parts, start=1):
        defer = index < len(parts) and hasattr(loss, "no_sync")
        with loss.no_sync() if defer else contextlib.nullcontext():
            out = loss(part, totals=totals)
            if not out["total"].requires_grad:
                raise ValueError(
                    '"total" has no gradient. Unfreeze the networks, or keep the graph of log_prob.'
                )
            # Without an actor, the parts share the graph that made the batch's log_prob.
            out["total"].backward(retain_graph=objective.actor_network is None and index < len(parts))
        outs.append(out.detach())
    return objective.merge(outs, process_group)


def _cut(batch: TensorDictBase, layout: Layout, size: int | None, budget: int | None) -> list[TensorDictBase]:
    for name, limit in (("micro_batch_size", size), ("max_tokens", budget)):
        if limit is not None:
            check_count(name, limit)
    view = BatchView(batch, layout)
    if budget is not None and not isinstance(layout, Tokens):
        raise ValueError(
            f"max_tokens needs layout=Tokens(), not {type(layout).__name__}(). Use micro_batch_size."
        )
    if len(batch) == 0:
        return [batch]
    size = size or len(batch)
    if not isinstance(layout, Tokens):
        return [batch[start : start + size] for start in range(0, len(batch), size)]

    parts, spans = [], _spans(view, layout)
    start, (left, right) = 0, spans[0]
    for row, (first, end) in enumerate(spans):
        rows, width = row - start + 1, max(right, end) - min(left, first)
        if row > start and (rows > size or (budget is not None and rows * width > budget)):
            parts.append(_trim(batch[start:row], view.shape[1], left, right))
            start, left, right = row, first, end
        left, right = min(left, first), max(right, end)
    return [*parts, _trim(batch[start:], view.shape[1], left, right)]


def _spans(view: BatchView, layout: Tokens) -> list[list[int]]:
    """For each row, its first column that is not padding and the one after its last."""
    rows, width = view.shape
    if view.find(layout.attention_mask) is None:
        return [[0, width]] * rows
    used = view.real().only(view.flag(layout.attention_mask)).dense(torch.device("cpu"))
    columns = torch.arange(width, device=used.device)
    first, end = torch.where(used, columns, width).amin(1), torch.where(used, columns + 1, 0).amax(1)
    return torch.stack([first, end], 1).tolist()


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
