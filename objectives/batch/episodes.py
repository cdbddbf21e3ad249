"""Works out, for every step, which step follows it and whether its episode ended (law 15)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import TensorDictBase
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

Order = tuple[int, order.Array, bool]
"""The dimension of time, the steps that their neighbour continues, and `Episodes.values_jump`."""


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
    pairs = []
    for key, after in lookup(batch, "next").items(True, True):
        now = lookup(batch, key)
        if isinstance(now, Tensor) and isinstance(after, Tensor) and now.shape == after.shape and now.numel():
            pairs += [key] if key in inputs or _may_be_state(path(key)[-1], layout) else []
    return [key for key in pairs if key in inputs or _STATES & set(path(key))] or pairs


def _may_be_state(name: str, layout: Steps) -> bool:
    if "value" in name or name in _NOT_STATES:
        return False
    return all(
        name != path(key)[-1] for key in (layout.reward, layout.done, layout.terminated, layout.state_value)
    )


def find_episodes(
    view: BatchView,
    *,
    inputs: Sequence[Key] = (),
    values: Sequence[Tensor] = (),
    needs_past: tuple[Tensor, BatchFault] | None = None,
) -> Episodes:
    """Works out the episodes of a batch of steps, or refuses it.

    It waits for the device once. It waits again only if a collector's batch turns out not to be in order.

    Args:
        view: The batch, under `Steps()` or `Agents()`.
        inputs: What the critic reads of the state.
        values: The value of each step's state and of its next state, if they are known already.
        needs_past: The steps that must come after their predecessor, and the error if one does not.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(find_episodes)(
            view, inputs=inputs, values=values, needs_past=needs_past
        )
    batch, moves, (ended, terminated) = view.batch, view.real(), _ended(view)
    if moves.mask is None and view.layout.mask is not None and batch.ndim > 1:
        _check_masks_are_read(view)
    turns = None if moves.mask is None else view.turns()
    is_init = None if view.find("is_init") is None else view.flag("is_init")
    ids = view.trajectory_ids()
    index, spans = lookup(batch, "index") if batch.ndim == 1 else None, lookup(batch, "steps_to_next_obs")
    known = {
        "ended": _for_all(view, ended),
        "first": None if is_init is None else _for_all(view, is_init),
        "present": None if moves.mask is None else view.present(ended.device),
        "ids": ids,
        "renumbered": None if ids is None else _an_agent_is_done(view),
        "index": index.reshape(len(batch), -1) if isinstance(index, Tensor) else None,
        "agent_ended": ended.expand(view.shape) if view.has_sequences else None,
        "turns": turns,
        "spans": None if spans is None else (spans > 1).any(),
        "needs_past": None if needs_past is None else needs_past[0],
    }
    if values:
        known["value"], known["next_value"] = values
    time, follows, values_jump = _on_device(view, known, inputs) or _on_host(view, known, inputs, needs_past)
    stops = ~follows if isinstance(follows, Tensor) else torch.from_numpy(~follows)
    stops = stops if ended.is_cpu else stops.to(ended.device, non_blocking=True)
    if view.has_sequences:  # an agent may stop while the others go on
        stops = stops.reshape(*batch.shape, 1) | ended
        stops = stops if is_init is None else stops | shift_left(is_init, True, time)
    return Episodes(time, stops, terminated, moves, None if turns is None else ~turns, values_jump)


def _on_device(view: BatchView, known: dict[Any, Any], inputs: Sequence[Key]) -> Order | None:
    """A rollout as it was collected stays on its device: the host reads only whether all is in order."""
    if known["ended"].is_cpu or known["spans"] is not None or known["index"] is not None:
        return None
    steps = _steps(view, known)
    if steps.time is None and steps.ids is None:
        return None
    keys = _witness_keys(view, known, inputs)
    known |= _fingerprints(view, keys)
    witnesses = [_state_witness(known, key) for key in keys]
    witnesses += [_value_witness(view, known, 10 * _SAME_VALUE)] if "value" in known else []
    follows, is_sound = order.is_as_flagged(steps, witnesses)
    if known["needs_past"] is not None:
        is_sound &= ~_lacks_past(known, follows, steps.dims[0])
    return (steps.dims[0], follows, False) if witnesses and is_sound else None


def _on_host(
    view: BatchView,
    known: dict[Any, Any],
    inputs: Sequence[Key],
    needs_past: tuple[Tensor, BatchFault] | None,
) -> Order:
    # On the CPU, looking twice is free, and the values usually spare us the observations.
    keys = None if "value" in known and known["ended"].is_cpu else _witness_keys(view, known, inputs)
    host = on_host(known | _fingerprints(view, keys) if keys else known)
    if host["spans"]:
        raise BatchFault(
            "time_order",
            'By "steps_to_next_obs", MultiStep has joined several steps into each one, and their rewards '
            "would count again. Compute the advantages without MultiStep: lmbda already looks ahead.",
        )
    steps, has_values, values_jump = _steps(view, host), "value" in host, False
    unrelated = has_values and order.are_unrelated(steps, host["value"], host["next_value"], _SAME_VALUE)
    if has_values and not (unrelated or steps.may_be_joined) and steps.dims[0] == steps.ended.ndim - 1:
        follows = order.by_values(steps, host["value"], host["next_value"])
        if follows is not None:
            return steps.dims[0], follows, False
    if keys is None and (keys := state_pairs(view, inputs)):
        host |= on_host(_fingerprints(view, keys))
    witnesses = [_state_witness(host, key) for key in keys or ()]
    if witnesses or not has_values:
        time, follows = order.by_states(steps, witnesses)
        if has_values:
            values_jump = bool((follows & ~_value_witness(view, host, 10 * _SAME_VALUE).leads_on(time)).any())
    elif unrelated:
        time, follows = order.by_flags(steps, blind=False)
    else:  # the stored values are all that is known of the states
        time, follows = order.by_states(steps, [_value_witness(view, host, _SAME_VALUE)])
    if needs_past is not None and _lacks_past(host, follows, time):
        raise needs_past[1]
    return time, follows, values_jump


def _witness_keys(view: BatchView, known: dict[Any, Any], inputs: Sequence[Key]) -> list[Key]:
    """Where a batch has neither next states nor values, a step count still shows the order."""
    is_counted = "value" not in known and isinstance(lookup(view.batch, "step_count"), Tensor)
    return state_pairs(view, inputs) or ["step_count"] * is_counted


def _check_masks_are_read(view: BatchView) -> None:
    """`pad_sequence` and `split_trajectories(prefix=...)` write masks under keys of their own."""
    for name, entry in view.batch.items():
        if name != "next" and not isinstance(entry, Tensor) and isinstance(entry, TensorDictBase):
            for key in entry.keys() if name in ("mask", "masks") else ["mask"]:
                mask = lookup(entry, key)
                if isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape == view.batch.shape:
                    raise BatchFault(
                        "time_order",
                        f"{show((name, key))} looks like the mask of a padded batch, but is not read. "
                        'Copy it to batch["mask"], or give the layout mask=None if the batch has no padding.',
                    )


def _steps(view: BatchView, known: dict[Any, Any]) -> order.Steps:
    fields = [known[name] for name in ("ended", "first", "present", "ids", "renumbered", "index")]
    names = view.batch.names
    time = names.index("time") if "time" in names else None
    return order.Steps(*fields, time, lookup(view.batch, "done") is not None)  # type: ignore[call-arg]


def _lacks_past(known: dict[Any, Any], follows: order.Array, time: int) -> Any:
    return (known["needs_past"] & ~order.shifted(follows, time, -1)).any()


def _state_witness(known: dict[Any, Any], key: Key) -> order.Witness:
    now, after, ended, turns = (known[key, part] for part in ("now", "after", "ended", "turns"))
    return order.Witness(show(under_next(key)), now, after, None, ended, turns)


def _value_witness(view: BatchView, known: dict[Any, Any], tolerance: float) -> order.Witness:
    value, next_value = (known[name].reshape(*view.batch.shape, -1) for name in ("value", "next_value"))
    ended = known["agent_ended"]
    size = torch.as_tensor(value).flatten()[:1024].abs().nan_to_num(0, 0).max()
    agents = (ended, known["turns"]) if ended is not None and value.shape == ended.shape else ()
    allowed = tolerance * (size + (size == 0))
    return order.Witness(
        "the next value", value, next_value, float(allowed) if size.is_cpu else allowed, *agents
    )


def _agents_of(view: BatchView, key: Key) -> tuple[Tensor | None, Tensor | None]:
    """If the entry is each agent's own: where that agent's episode ends, and where it acts."""
    batch, layout, shape = view.batch, cast(Steps, view.layout), view.batch.get(key).shape
    if view.has_sequences and len(layout.places(key)) == 1 and layout.is_per_decision(key, shape, view.shape):
        return _ended(view)[0].expand(view.shape), view.turns()
    group, agents = path(key)[:1], shape[: batch.ndim + 1]  # a central critic reads other groups too
    flags = [lookup(batch, name) for name in (("next", *group, "done"), (*group, "mask")) if key not in group]
    fits = [isinstance(each, Tensor) and same_but_for_ones(each.shape, agents) for each in flags]
    if len(agents) == batch.ndim or not fits or not fits[0]:
        return None, None
    return flags[0].reshape(agents).bool(), flags[1].reshape(agents).bool() if fits[1] else None


def _fingerprints(view: BatchView, keys: list[Key]) -> dict[Any, Tensor | None]:
    """For each entry, a number per step, or per agent and step, that changes when any of its bits does."""
    found: dict[Any, Tensor | None] = {}
    for key in keys:
        now, after = view.batch.get(key), view.batch.get(join("next", key), None)
        after = now + 1 if after is None else after  # the step count
        found[key, "ended"], found[key, "turns"] = ended, _ = _agents_of(view, key)
        shape = (*view.batch.shape, 1) if ended is None else ended.shape
        # Of two precisions, the narrower is what both have in common.
        dtype = min(now.dtype, after.dtype, key=lambda each: each.itemsize)
        found[key, "now"], found[key, "after"] = (_hash(each.to(dtype), shape) for each in (now, after))
    return found


def _ended(view: BatchView) -> tuple[Tensor, Tensor]:
    """Where an episode ends for any reason, and where it is terminated."""
    layout = cast(Steps, view.layout)
    terminated = view.flag(layout.terminated)
    ended = view.flag(layout.done) | terminated
    if view.has_sequences and view.find(layout.terminated) != layout.terminated:  # these are the agents' own
        team = _per_step(view, layout.terminated)
        is_cut = ended & (view.find(layout.done) != layout.done)
        terminated = terminated if team is None else terminated | (align(team, ended) & ~is_cut)
        ended = ended | terminated
    team_done = None if view.find(layout.done) == ("next", "done") else _per_step(view, ("next", "done"))
    return ended if team_done is None else ended | align(team_done, ended), terminated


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
