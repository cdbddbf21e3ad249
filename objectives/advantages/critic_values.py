"""Runs a critic on each step's state and on its next state."""

import torch
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from objectives._utils.checks import BatchFault
from objectives._utils.devices import may_hold_nan
from objectives._utils.internals import assert_on_device
from objectives._utils.keys import Key, join, missing, path, show_all, under_next
from objectives._utils.numerics import align, constant
from objectives._utils.preserve import preserved
from objectives.batch.episodes import Episodes, find_episodes, state_pairs
from objectives.batch.view import BatchView
from objectives.scoring.modules import keys_in, keys_out, output_key, state_keys
from objectives.scoring.recurrent import KEEP_THE_STATE, has_sequence_mode, init_key, was_written
from objectives.scoring.workspace import Workspace

_ATTENDS = (
    "The critic's value of a step depends on other steps, as with attention over time. It keeps no recurrent "
    'state, so a next state cannot be valued on its own. Store "state_value" and ("next", "state_value") '
    "yourself, each with its past, and pass critic=None."
)


def critic_values(critic: nn.Module, view: BatchView) -> tuple[Episodes, list[Tensor]]:
    """Writes both values, and returns them too: another critic's may lie where the layout looks first."""
    key, states = output_key(keys_out(critic), view, view.layout.state_value, "critic"), state_keys(critic)
    inputs = [name for name in keys_in(critic) if name not in states and path(name)[-1] != "is_init"]
    now = Workspace(view, view.real())
    later, is_compact = _next_states(now, inputs)
    if states:
        episodes = find_episodes(view, inputs=inputs, needs_past=_lacking_memory(critic, states, view))
        next_value = _recurrent_values(critic, key, states, now, later, episodes)
    elif has_sequence_mode(critic):
        raise ValueError(_ATTENDS)
    elif is_compact:
        now.run(critic)
        episodes = find_episodes(view)
        next_value = _of_successor(now.get(key), now.get(key), _ends(view, episodes), episodes.time)
    else:
        now.run(critic)
        later.run(critic)
        next_value = later.get(key)
        values = [constant(view.fit(key, each)) for each in (now.get(key), next_value)]
        episodes = find_episodes(view, inputs=inputs, values=values)
        if episodes.values_jump:
            _check_steps_are_apart(critic, key, inputs, view, episodes.time)
    view.batch.set(key, now.get(key))
    view.batch.set(under_next(key), next_value)
    return episodes, [constant(view.fit(key, each)) for each in (now.get(key), next_value)]


def _next_states(now: Workspace, inputs: list[Key]) -> tuple[Workspace, bool]:
    """Where a next state is NaN, or the batch stores none at all, the step's own state stands in."""
    view = now.view
    later = Workspace(view, now.valid, view.batch.get("next"))
    absent = [name for name in inputs if later.get(name) is None]
    if absent and state_pairs(view, inputs):
        advice = "The critic needs it to value the next state. If a trunk writes it, put that in front."
        raise missing([join("next", absent[0])], view.batch, advice)
    for name in inputs:
        for leaf, own in now.leaves(name).items():
            after = later.get(leaf)
            if after is None:
                later.set(leaf, own)
            elif isinstance(after, Tensor) and after.shape == own.shape and may_hold_nan(after):
                later.set(leaf, torch.where(after.isnan(), own, after))
    return later, bool(absent)


def _lacking_memory(critic: nn.Module, states: list[Key], view: BatchView) -> tuple[Tensor, BatchFault]:
    """The steps in the middle of an episode for which the batch has no state of the critic."""
    batch = view.batch

    def per_step(flags: Tensor) -> Tensor:
        return flags.reshape(*batch.shape, -1).any(-1)

    is_init = view.tensor(init_key(critic) or "is_init", "A recurrent critic needs it: add InitTracker().")
    # A SliceSampler sets is_init at the start of every slice, wherever in the episode that is.
    if (count := batch.get("step_count", None)) is not None:
        lacking = per_step(count != 0)
    else:
        lacking = per_step(~is_init.bool()) | (batch.ndim == 1 and "index" in batch)
    if all(key in batch for key in states):
        lacking = lacking & ~was_written([batch.get(key) for key in states])
    return lacking & view.present(is_init.device), BatchFault(
        "recurrent",
        f"The critic is recurrent, and a sequence begins in the middle of an episode, but the batch lacks "
        f"its state {show_all(states)} there. {KEEP_THE_STATE}",
    )


def _recurrent_values(
    critic: nn.Module, key: Key, states: list[Key], now: Workspace, later: Workspace, episodes: Episodes
) -> Tensor:
    """Runs whole sequences for the values, and then one step more from the state at each one's end."""
    view, flag = now.view, init_key(critic) or "is_init"
    if episodes.time != view.batch.ndim - 1:
        raise ValueError(f"A recurrent critic needs time last, but it is dimension {episodes.time}.")
    ends, is_init = _ends(view, episodes), view.tensor(flag)
    starts = is_init | align(ends.roll(1, -1), is_init)
    now.set(flag, starts)
    with set_recurrent_mode(True):
        now.run(critic)
    later.set(flag, torch.zeros_like(starts))
    for state in states:
        later.set(state, now.get(join("next", state)))
    _check_states_at_ends([later.get(state) for state in states], ends & view.present(ends.device))
    with set_recurrent_mode(False):
        later.run(critic)
    return _of_successor(now.get(key), later.get(key), ends, episodes.time)


def _check_states_at_ends(states: list[Tensor], ends: Tensor) -> None:
    """An older TorchRL's recurrent modules leave zeros at the end of all but the longest sequences."""
    written = torch.stack([(state != 0).reshape(*ends.shape, -1).any(-1) for state in states]).any(0)
    message = (
        "The recurrent critic wrote no next state where a sequence ends, so the value after it is unknown. "
        'Upgrade TorchRL, or store "state_value" and ("next", "state_value") yourself and pass critic=None.'
    )
    assert_on_device(~(written.any() & (ends & ~written).any()), BatchFault("recurrent", message))


def _ends(view: BatchView, episodes: Episodes) -> Tensor:
    """The steps after which no agent goes on."""
    return episodes.stops.all(-1) if view.has_sequences else episodes.stops


def _of_successor(value: Tensor, at_ends: Tensor, ends: Tensor, time: int) -> Tensor:
    return torch.where(align(ends, value), at_ends, value.roll(-1, time))


def _check_steps_are_apart(
    critic: nn.Module, key: Key, inputs: list[Key], view: BatchView, time: int
) -> None:
    """One state got two values. Dropout and rounding do that too, so change every other step and look."""
    same, other = Workspace(view, view.real()), Workspace(view, view.real())
    later, _ = _next_states(same, inputs)
    for name in inputs:
        for leaf, own in same.leaves(name).items():
            if isinstance(own, Tensor):
                mixed = own.clone()
                mixed.movedim(time, 0)[::2] = later.get(leaf).movedim(time, 0)[::2]
                other.set(leaf, mixed)
    for space in (same, other):
        with preserved(critic):
            space.run(critic.eval())
    before, after = (space.get(key).movedim(time, 0)[1::2] for space in (same, other))
    if not torch.allclose(before, after, rtol=1e-5, atol=1e-7, equal_nan=True):
        raise ValueError(_ATTENDS)
