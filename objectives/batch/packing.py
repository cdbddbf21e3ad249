"""Packs and pads rows of tokens, and refuses packed rows where they would give wrong numbers."""

import bisect
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_leaf_nontensor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from objectives._utils.checks import check_count, check_type
from objectives._utils.keys import Key, show, show_all
from objectives._utils.numerics import align
from objectives.batch.layout import Tokens
from objectives.batch.view import BatchView, device_of

_MOST_REPEATED = 256  # numbers per sample


def pack(batch: TensorDictBase, *, max_tokens: int, layout: Tokens = Tokens()) -> TensorDictBase:
    """Put several sequences into each row, without their padding. A loss gives the same on both batches.

    Compute the advantages first. The sequences are placed from the longest to the shortest, each into the
    fullest row that has room. Within a row they keep their original order.

    Args:
        batch: Padded rows, `[B]`. `attention_mask` says what is padding.
        max_tokens: The most tokens in a row. A longer sequence is refused.
        layout: The keys of the batch.

    Returns:
        A new batch with `position_ids` and `attention_mask`. A number per sample, or a vector of up to 256,
        is repeated along its sequence. Text becomes a list for each row. Gradients pass through.

    Examples:
        >>> mask = torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1]]).bool()
        >>> batch = TensorDict(attention_mask=mask, token_mask=mask, advantage=[1.0, -1.0], batch_size=[2])
        >>> packed = pack(batch, max_tokens=8)
        >>> packed["position_ids"], packed["advantage"]
        (tensor([[0, 1, 2, 0, 1]]), tensor([[ 1.,  1.,  1., -1., -1.]]))
    """
    check_count("max_tokens", max_tokens)
    check_type("pack's layout", layout, Tokens, "Tokens()")
    if layout.position_ids is None:
        raise ValueError("pack writes position_ids, but the layout has position_ids=None. Name a key.")
    view = BatchView(batch, layout.with_keys(position_ids=None))
    if layout.position_ids in batch.keys(True):
        unpacked(BatchView(batch, layout), "pack")
    used = view.attended().dense(device_of(batch))
    lengths = used.sum(1).tolist()
    rows = _fill(lengths, max_tokens)
    width = max([sum(lengths[each] for each in row) for row in rows], default=view.shape[1])

    # For each packed token: whether it is real, and the row and column that it comes from.
    order = torch.tensor([each for row in rows for each in row], dtype=torch.long, device=used.device)
    totals = order.new_tensor([sum(lengths[each] for each in row) for row in rows])
    real = torch.arange(width, device=used.device) < totals[:, None]
    source, column = used[order].nonzero(as_tuple=True)
    source = order[source]

    def lay(values: Tensor) -> Tensor:
        return values.new_zeros(*real.shape, *values.shape[1:]).masked_scatter(
            align(real, values[None]), values
        )

    packed = TensorDict({}, [len(rows)], device=batch.device)
    for key in batch.keys(True, True, is_leaf=is_leaf_nontensor):
        entry = batch.get(key)
        if not isinstance(entry, Tensor):
            texts = entry.tolist()
            lists = [NonTensorData([texts[each] for each in row]) for row in rows]
            packed.set(key, NonTensorStack(*lists) if lists else NonTensorData([], batch_size=[0]))
        else:
            per_token = entry.shape[:2] == view.shape
            packed.set(key, lay(entry[source, column] if per_token else _repeatable(key, entry)[source]))
    packed.set(layout.position_ids, lay((used.cumsum(1) - 1)[source, column]))
    return packed if layout.attention_mask is None else packed.set(layout.attention_mask, real)


def pad(batch: TensorDictBase, *, layout: Tokens = Tokens()) -> TensorDictBase:
    """Pad rows of different lengths with zeros on the right. They may be jagged tensors or a lazy stack.

    Returns:
        A new batch with an `attention_mask`. Gradients pass through.

    Examples:
        >>> rows = torch.nested.nested_tensor([torch.ones(3), torch.ones(1)], layout=torch.jagged)
        >>> pad(TensorDict(token_mask=rows, batch_size=[2]))["attention_mask"]
        tensor([[ True,  True,  True],
                [ True, False, False]])
    """
    rows, padded = batch.unbind(0), TensorDict({}, batch.shape[:1], device=batch.device)
    keys = [list(row.keys(True, True, is_leaf=is_leaf_nontensor)) for row in rows]
    for index, own in enumerate(keys):
        if uneven := sorted({*own} ^ {*keys[0]}, key=show):
            raise ValueError(
                f"Only one of the rows 0 and {index} has {show_all(uneven)}. Give every row the same "
                "entries, or exclude these before you join the batches."
            )
    for key in keys[0]:
        entries = [row.get(key) for row in rows]
        has_length = isinstance(entries[0], Tensor) and entries[0].ndim
        padded.set(key, _pad_entry(key, entries) if has_length else torch.stack(entries))
    if layout.attention_mask is not None and layout.find(padded, layout.attention_mask) is None:
        real = [torch.ones_like(row[layout.token_mask], dtype=torch.bool) for row in rows]
        padded.set(layout.attention_mask, pad_sequence(real, batch_first=True))
    return padded


def _pad_entry(key: Key, rows: list[Tensor]) -> Tensor:
    if key == "sampling_ids":  # there 0 is a token, and -1 is none
        most = max(row.shape[-1] for row in rows)
        rows = [torch.nn.functional.pad(row, (0, most - row.shape[-1]), value=-1) for row in rows]
    if len(shapes := {tuple(row.shape[1:]) for row in rows}) > 1:
        raise ValueError(f"The rows of {show(key)} differ in more than their length: {sorted(shapes)}.")
    return pad_sequence(rows, batch_first=True, padding_value=-1 if key == "sampling_ids" else 0)


def is_packed(view: BatchView) -> bool:
    """Whether a row holds several sequences, or `pack` has repeated the reward. It makes the device wait."""
    if view.layout.positions_in(view.batch) is None:
        return False
    attended: Any = view.attended()
    # Without an attention mask, each token of padding looks like a sequence of one.
    counted = attended.only((attended.lengths() > 1) | view.decisions().dense(attended.index.device))
    if (counted.of_sequences().mask.sum(1) > 1).any():
        return True
    place = view.find(view.layout.reward)
    reward = None if place is None else view.batch.get(place)
    if not isinstance(reward, Tensor) or reward.shape not in (view.shape, (*view.shape, 1)):
        return False
    reward = reward.reshape(view.shape)
    on_prompt = counted.mask & ~view.decisions().dense(reward.device) & (reward != 0)
    return bool(on_prompt.any() and counted.is_repeated(reward)[counted.mask].all())


def unpacked(view: BatchView, user: str) -> BatchView:
    """Return a view that ignores `position_ids`. If the batch is packed, refuse it in the name of `user`."""
    key = view.layout.positions_in(view.batch)
    if key is None:
        return view
    if is_packed(view):
        raise ValueError(
            f"{user} needs one sequence to a row, but by {show(key)} this batch is packed. "
            "Run it on the padded batch, and pack afterwards."
        )
    return BatchView(view.batch, view.layout.with_keys(position_ids=None))


def _fill(lengths: list[int], room: int) -> list[list[int]]:
    """Best fit, longest first. Sequences without a token are left out."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # (room left, row), sorted
    for each in sorted((each for each, length in enumerate(lengths) if length), key=lambda i: -lengths[i]):
        if lengths[each] > room:
            raise ValueError(f"Row {each} has {lengths[each]} tokens, more than max_tokens={room}. Raise it.")
        place = bisect.bisect_left(free, (lengths[each], 0))
        left, row = free.pop(place) if place < len(free) else (room, len(rows))
        rows += [[]] if row == len(rows) else []
        rows[row].append(each)
        bisect.insort(free, (left - lengths[each], row))
    return sorted(sorted(row) for row in rows)


def _repeatable(key: Key, entry: Tensor) -> Tensor:
    sizes = [size for size in entry.shape[1:] if size != 1]
    if len(sizes) > 1 or sum(sizes) > _MOST_REPEATED:
        raise ValueError(
            f"{show(key)} has shape {list(entry.shape)}: it is not per token, and too large to repeat for "
            f"each. Leave it out with batch.exclude({show(key)}), or if the model needs it, do not pack."
        )
    return entry
