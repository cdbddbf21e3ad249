"""Works out, for every step, which step follows it and whether its episode ended (law 15)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from objectives._utils.checks import BatchFault
from objectives._utils.devices import on_host
from objectives._utils.internals import lookup
from objectives._utils.keys import Key, join, path, show, under_next
from objectives._utils.numerics import align, same_but_for_ones
from objectives.batch import order
from objectives.batch.layout import Steps
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.functional.scan import shift_left

_STATES = {"observation", "pixels", "state", "step_count"}
_NOT_STATES = {"done", "terminated", "truncated", "reward", "is_init"}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 2**21  # numbers that are hashed in one go
_SAME_VALUE = 1e-5  # two passes of a critic may round differently


@dataclass(frozen=True)
class Episodes:
    """How a batch's steps hang together. The flags broadcast against its decisions.

    Attributes:
        time: The dimension along which steps follow each other.
        stops: Where the following step is not the successor: the episode ended, or was cut off.
        terminated: Where the episode ended for good, so that no value follows.
        moves: The decisions that were made.
        waits: Where an agent waits for its turn, or `None` if agents take no turns.
        values_jump: Whether a step's next value differs from the value of its successor.
    """

    time: int
    stops: Tensor
    terminated: Tensor
    moves: Selection
    waits: Tensor | None
    values_jump: bool


def state_pairs(view: BatchView, inputs: Sequence[Key] = ()) -> list[Key]:
    """The entries that describe the state, and are stored both at the root and under `next`.

    These are the observations and a network's `inputs` or, if there are none, any such entry.
    """
    batch, layout = view.batch, cast(Steps, view.layout)
    results = _NOT_STATES | {path(key)[-1] for key in (layout.reward, layout.done, layout.terminated)}
    pairs = []
    for key, after in batch.get("next").items(True, True):
        name, now = path(key)[-1], lookup(batch, key)
        if isinstance(now, Tensor) and isinstance(after, Tensor) and now.shape == after.shape and now.numel():
            is_value = "value" in name or name == path(layout.state_value)[-1]
            pairs += [key] if key in inputs or not (name in results or is_value) else []
    return [key for key in pairs if key in inputs or _STATES & set(path(key))] or pairs


@torch.compiler.disable
def find_episodes(
    view: BatchView,
    *,
    inputs: Sequence[Key] = (),
    values: Sequence[Tensor] = (),
    needs_past: tuple[Tensor, BatchFault] | None = None,
) -> Episodes:
    """Works out the episodes of a batch of steps, or refuses it. It waits for the device once.

    Args:
        view: The batch, under `Steps()` or `Agents()`.
        inputs: What the critic reads of the state.
        values: The value of each step's state and of its next state, if they are known already.
        needs_past: The steps that must come after their predecessor, and the error if one does not.
    """
    layout, shape = cast(Steps, view.layout), view.batch.shape
    terminated = view.flag(layout.terminated)
    ended = view.flag(layout.done) | terminated
    team_done = None if view.find(layout.done) == ("next", "done") else _per_step(view, ("next", "done"))
    ended = ended if team_done is None else ended | align(team_done, ended)
    is_init = None if view.find("is_init") is None else view.flag("is_init")
    moves, turns = view.real(), view.turns()

    time, follows, values_jump = _read_order(view, ended, is_init, turns, inputs, values, needs_past)
    stops = torch.from_numpy(~follows).to(ended.device, non_blocking=True)
    if view.has_sequences:  # an agent may stop while the others go on
        stops = stops.reshape(*shape, 1) | ended
        stops = stops if is_init is None else stops | shift_left(is_init, True, time)
    return Episodes(time, stops, terminated, moves, None if turns is None else ~turns, values_jump)


def _read_order(
    view: BatchView,
    ended: Tensor,
    is_init: Tensor | None,
    turns: Tensor | None,
    inputs: Sequence[Key],
    values: Sequence[Tensor],
    needs_past: tuple[Tensor, BatchFault] | None,
) -> tuple[int, np.ndarray, bool]:
    batch, ids = view.batch, view.trajectory_ids()
    index = lookup(batch, "index") if batch.ndim == 1 else None
    spans = lookup(batch, "steps_to_next_obs")
    known = {
        "ended": _for_all(view, ended),
        "first": None if is_init is None else _for_all(view, is_init),
        "present": view.present(ended.device) if view.layout.masks_in(batch) else None,
        "ids": ids,
        "renumbered": None if ids is None else _an_agent_is_done(view),
        "index": index.reshape(len(batch), -1) if isinstance(index, Tensor) else None,
        "agent_ended": ended.expand(view.shape) if view.has_sequences else None,
        "turns": turns,
        "spans": None if spans is None else (spans > 1).any(),
        "needs_past": None if needs_past is None else needs_past[0],
    }
    known |= zip(("value", "next_value"), (each.reshape(*batch.shape, -1) for each in values), strict=False)
    # On the host, looking twice is free, and the values usually spare us the observations.
    keys = None if values and ended.is_cpu else state_pairs(view, inputs)
    host = on_host(known | _fingerprints(view, keys or []))
    if host["spans"]:
        raise BatchFault(
            "time_order",
            'By "steps_to_next_obs", MultiStep has joined several steps into each one, and their rewards '
            "would count again. Compute the advantages without MultiStep: lmbda already looks ahead.",
        )
    named = view.time_dim() if "time" in batch.names else None
    fields = {name: host[name] for name in ("ended", "first", "present", "ids", "renumbered", "index")}
    steps = order.Steps(**fields, time=named, from_env=lookup(batch, "done") is not None)
    found, values_jump = _by_values(steps, host["value"], host["next_value"]) if values else None, False
    if found is None:
        if keys is None:
            keys = state_pairs(view, inputs)
            host |= on_host(_fingerprints(view, keys))
        witnesses = [_state_witness(view, host, key) for key in keys]
        # Without observations, the stored values are all that is known of the states.
        instead = [_value_witness(host, _SAME_VALUE)] if values and not witnesses else []
        found = order.by_states(steps, witnesses + instead)
        if values and witnesses:
            leads = _value_witness(host, 10 * _SAME_VALUE).leads_on(found[0])
            values_jump = bool((found[1] & ~leads).any())
    time, follows = found
    if needs_past is not None and (host["needs_past"] & ~np.roll(follows, 1, time)).any():
        raise needs_past[1]
    return time, follows, values_jump


def _by_values(steps: order.Steps, value: np.ndarray, next_value: np.ndarray) -> Any:
    """The usual case: the values change at every step, and each next value is exactly the following one."""
    if steps.dims[0] != steps.ended.ndim - 1 or steps.may_be_joined:
        return None
    time, follows = steps.dims[0], steps.links(steps.dims[0])
    count = np.count_nonzero(follows)
    follows &= ~steps.new_id(time) if steps.ids is not None else follows
    now, after = (each.reshape(follows.size, -1) for each in (value, next_value))
    doubtful = after[:-1] != now[1:]
    doubtful |= after[:-1] == now[:-1]
    doubtful &= follows.reshape(-1, 1)[:-1]
    return None if doubtful.any() or 2 * np.count_nonzero(follows) <= count else (time, follows)


def _state_witness(view: BatchView, host: dict[Any, Any], key: Key) -> order.Witness:
    agents = (host["agent_ended"], host["turns"]) if _is_per_agent(view, key) else ()
    return order.Witness(show(under_next(key)), host[key, 0], host[key, 1], 0.0, *agents)


def _value_witness(host: dict[Any, Any], tolerance: float) -> order.Witness:
    value, ended = host["value"], host["agent_ended"]
    sample = np.abs(value.reshape(-1)[:1024])
    size = float(sample[np.isfinite(sample)].max(initial=0)) or 1
    agents = (ended, host["turns"]) if ended is not None and value.shape == ended.shape else ()
    return order.Witness("the next value", value, host["next_value"], tolerance * size, *agents)


def _is_per_agent(view: BatchView, key: Key) -> bool:
    """Whether the entry is the agents' own, and not another group's or the whole team's."""
    is_theirs = view.has_sequences and len(view.layout.places(key)) == 1
    return is_theirs and view.layout.is_per_decision(key, view.batch.get(key).shape, view.shape)


def _fingerprints(view: BatchView, keys: list[Key]) -> dict[Any, Tensor]:
    """For each entry, a number per step, or per agent and step, that changes when any of its bits does."""
    found = {}
    for key in keys:
        now, after = view.batch.get(key), view.batch.get(join("next", key))
        shape = view.shape if _is_per_agent(view, key) else (*view.batch.shape, 1)
        # Of two precisions, the narrower is what both have in common.
        dtype = min(now.dtype, after.dtype, key=lambda each: each.itemsize)
        found[key, 0], found[key, 1] = (_hash(each.to(dtype), shape) for each in (now, after))
    return found


def _hash(entry: Tensor, shape: Sequence[int]) -> Tensor:
    rows = entry.detach().reshape(math.prod(shape), -1)
    rows = rows.view(_INTEGERS[rows.dtype.itemsize]) if rows.is_floating_point() else rows
    weights = torch.arange(1, rows.shape[1] + 1, device=rows.device) * 0x5851F42D4C957F2D
    weights = weights * (weights + 0x14057B7EF767814F) * 2 + 1  # odd, and with no pattern that sums cancel
    parts = rows.split(max(_AT_ONCE // rows.shape[1], 1))
    return torch.cat([(part * weights).sum(-1) for part in parts]).reshape(shape)


def _per_step(view: BatchView, key: Key) -> Tensor | None:
    entry = lookup(view.batch, key)
    fits = isinstance(entry, Tensor) and same_but_for_ones(entry.shape, view.batch.shape)
    return entry.reshape(view.batch.shape).bool() if fits else None


def _for_all(view: BatchView, flags: Tensor) -> Tensor:
    return flags.all(-1) if view.has_sequences else flags


def _an_agent_is_done(view: BatchView) -> Tensor | None:
    """A collector gives a new trajectory id at each such step, though the others' episode goes on."""
    flags = [
        entry.reshape(*view.batch.shape, -1).bool().any(-1)
        for key, entry in view.batch.get("next").items(True, True)
        if not isinstance(key, str) and key[-1] == "done"
    ]
    return torch.stack(flags).any(0) if flags else None
