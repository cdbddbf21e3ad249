"""Reads the ids of groups and episodes, which may be numbers or text."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData
from torch import Tensor

from objectives._utils.checks import describe
from objectives._utils.keys import Key, missing, show
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.advice import advice_for
from objectives.batch.view import BatchView


def read_ids(view: BatchView, key: Key, rows: Tensor) -> Tensor | list[Any]:
    """The ids of these samples of the flattened batch, on the host."""
    place = view.find(key)
    if place is None:
        raise missing([key], view.batch, advice_for(key, view.batch, view.layout))
    ids = view.batch.get(place)
    if not isinstance(ids, Tensor):  # such as the prompts themselves
        labels = _labels(view, place)
        return [_checked(place, labels[row]) for row in rows.tolist()]
    if not same_but_for_ones(ids.shape, view.batch.shape):
        raise ValueError(
            f"{show(place)} has shape {list(ids.shape)}, but must hold one id per sample, "
            f"{list(view.batch.shape)}."
        )
    return ids.reshape(-1)[rows].cpu()


def numbered(ids: Sequence[Any]) -> Tensor:
    """Ids of any kind, from all ranks, as 0, 1, 2 and so on."""
    if isinstance(ids[0], Tensor):
        return torch.cat(list(ids)).unique(return_inverse=True)[1]
    seen: dict[Any, int] = {}
    return torch.tensor([seen.setdefault(each, len(seen)) for part in ids for each in part], dtype=torch.long)


def _labels(view: BatchView, place: Key) -> list[Any]:
    entry = view.batch.get(place)
    whole: Any = entry.data if isinstance(entry, NonTensorData) else None
    if view.batch.numel() > 1 and isinstance(whole, np.ndarray | list | tuple):
        # A TensorDict does not index such a value with its rows, and an earlier shuffle leaves no trace.
        raise _not_per_row(place, f"{describe(whole)} as one value, which stays as it is when rows move")
    if isinstance(whole, np.ndarray):
        return [tuple(whole.flat)]
    return view.batch.select(place).reshape(-1).get(place).tolist()


def _checked(place: Key, label: Any) -> Any:
    if not isinstance(label, Hashable):
        raise _not_per_row(place, f"{describe(label)} for one sample")
    return label


def _not_per_row(place: Key, found: str) -> ValueError:
    return ValueError(
        f"{show(place)} holds {found}. Store one number or text for each row before the batch is cut, "
        f"shuffled or put into a buffer: batch[{show(place)}] = [str(each) for each in ids]."
    )
