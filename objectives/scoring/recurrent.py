"""Tells a recurrent network where its sequences begin, so that steps may come in any order.

TorchRL's recurrent modules read the last batch dimension as time, and take up the stored state where
`is_init` is true. So `is_init` is made true at every step that does not continue the step before it.
Nothing here waits for the device.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.checks import BatchFault
from objectives._utils.internals import assert_on_device
from objectives._utils.keys import Key, join, path, show, show_all
from objectives._utils.numerics import align
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.scoring.modules import keys_in, state_keys

_SHUFFLED = 2 / 3  # slices of two steps break off at half of their steps
KEEP_THE_STATE = (
    "Let the collector run the network, as in TensorDictSequential(actor, critic), give the environment its "
    "primer with get_primers_from_module, and keep the state in the batch."
)


def has_sequence_mode(module: Any) -> bool:
    """Whether a part of the module has TorchRL's `recurrent_mode`, in which it runs along time."""
    return any(hasattr(type(part), "recurrent_mode") for part in module.modules())


def init_key(module: Any) -> Key | None:
    """The `is_init` entry that the module reads."""
    return next((key for key in keys_in(module) if path(key)[-1] == "is_init"), None)


@contextlib.contextmanager
def restarting(module: Any, entries: TensorDictBase, view: BatchView, valid: Selection) -> Iterator[None]:
    """While `module` runs on `entries`, their `is_init` is true wherever one of its sequences begins."""
    if view.time_dim() != view.batch.ndim - 1 and state_keys(module):
        raise ValueError(f"A recurrent network needs time last, but the names are {view.batch.names}.")
    key = sequence_flag(module, entries)
    if key is None:
        yield
        return
    is_init = entries.get(key)
    entries.set(key, sequence_starts(module, is_init, view, valid))
    yield
    entries.set(key, is_init)  # another network has a memory of its own


def sequence_flag(module: Any, batch: TensorDictBase) -> Key | None:
    """The batch's `is_init`, if the module reads it and now runs along time."""
    key = init_key(module)
    is_read = key is not None and batch.get(key, None) is not None
    return key if is_read and any(_runs_along_time(part) for part in module.modules()) else None


def sequence_starts(module: Any, is_init: Tensor, view: BatchView, valid: Selection) -> Tensor:
    """`is_init`, and the steps whose memory is not the one that the step before them left."""
    batch, time, states = view.batch, view.batch.ndim - 1, state_keys(module)
    shape = is_init.shape[:-1] if is_init.ndim > batch.ndim and is_init.shape[-1] == 1 else is_init.shape
    first = is_init.reshape(shape).bool()
    present = align(view.present(is_init.device), first).expand(shape)
    later = align(torch.arange(batch.shape[-1], device=first.device).expand(batch.shape) > 0, first)
    links = later & present & present.roll(1, time) & ~first
    stored = [state for key in states if (state := batch.get(key, None)) is not None]
    breaks = links & _breaks(module, view, shape, must_know=bool(stored) and batch.shape[-1] > 1)
    counts = align(valid.dense(first.device).reshape(*batch.shape, -1).any(-1), first)
    if stored and len(stored) == len(states):
        lost = breaks & ~was_written(stored)
        if batch.ndim == 1:  # in a shuffled batch, two neighbours that meet by chance are no sequence
            breaks = breaks | (links & (breaks.sum() > _SHUFFLED * links.sum()))
        breaks = breaks | (later & present & ~present.roll(1, time))  # a masked step passes nothing on
    else:
        lost = breaks | (~later & ~first)
    message = (
        "A recurrent network would start in the middle of an episode, and the batch lacks its state "
        f"{show_all(states) if states else 'from the earlier steps'}. Train on whole episodes. "
        f"{f'Or store the state: {KEEP_THE_STATE}' if states else ''}"
    )
    assert_on_device(~(lost & counts).any(), BatchFault("recurrent", message.strip()))
    return (first | breaks).reshape(is_init.shape).to(is_init.dtype)


def was_written(states: list[Tensor]) -> Tensor:
    """Whether a network wrote these states. A primer alone leaves zeros."""
    return torch.stack([(state != 0).any() for state in states]).any()


def _breaks(module: Any, view: BatchView, shape: torch.Size, must_know: bool) -> Tensor:
    """The steps that do not follow from the one before, by the best evidence that the batch has."""
    batch, time, states = view.batch, view.batch.ndim - 1, state_keys(module)
    breaks = torch.zeros(shape, dtype=torch.bool, device=batch.get(init_key(module)).device)
    if (ids := view.trajectory_ids()) is not None:
        breaks = breaks | align(ids != ids.roll(1, time), breaks)
    evidence = []
    if batch.ndim == 1:  # the rows of a larger batch are sequences unless the states deny it
        inputs = [key for key in keys_in(module) if key not in (*states, init_key(module))]
        evidence = [_any(now != before, batch.shape) for now, before in _pairs(batch, inputs)]
        if isinstance(index := batch.get("index", None), Tensor):  # the places in a replay buffer
            evidence.append((index - index.roll(1, 0)).reshape(len(batch), -1).sum(-1) != 1)
    for differs in evidence:
        breaks = breaks | align(differs, breaks)
    handed_on = _pairs(batch, states)
    for now, before in handed_on[:1]:
        # A pass over whole sequences writes zeros as the next state, which say nothing.
        breaks = torch.where(_any(before != 0, shape), _any(now != before, shape), breaks)
    if must_know and batch.ndim == 1 and not (evidence or handed_on):
        raise BatchFault(
            "recurrent",
            "The network is recurrent, and nothing in this flat batch shows whether its steps are in order. "
            f"Keep {show(join('next', states[0]))}, or give whole sequences as the rows of a [B, T] batch.",
        )
    return breaks


def _pairs(batch: TensorDictBase, keys: list[Key]) -> list[tuple[Tensor, Tensor]]:
    """Each step's entry, beside what the step before it holds under `next`."""
    pairs = [(batch.get(key, None), batch.get(join("next", key), None)) for key in keys]
    return [
        (now, after.roll(1, batch.ndim - 1))
        for now, after in pairs
        if isinstance(now, Tensor) and isinstance(after, Tensor) and now.shape == after.shape
    ]


def _any(flags: Tensor, shape: torch.Size) -> Tensor:
    return flags.reshape(*shape, -1).any(-1)


def _runs_along_time(part: Any) -> bool:
    return hasattr(type(part), "recurrent_mode") and bool(part.recurrent_mode)
