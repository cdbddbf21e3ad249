"""Read a batch by the `tensor_keys` of a TorchRL loss."""

import functools
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import TanhNormal

from objectives._utils.checks import check_type
from objectives._utils.internals import lookup
from objectives._utils.keys import Key, as_key, join, missing, overlap, path, show, show_all
from objectives._utils.numerics import add_up, align, constant, same_but_for_ones, widen
from objectives.batch.layout import Agents, Steps
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView, device_of, stand_in
from objectives.compat.torchrl.actors import heads_of, log_prob_of, read
from objectives.compat.torchrl.masks import Masks, sum_to_shape
from objectives.scoring.actor_parts import Draw, stages_of
from objectives.scoring.modules import keys_out
from objectives.scoring.old_policy import heads_if_stored, unrounded
from objectives.scoring.recurrent import sequence_flag, sequence_starts
from objectives.scoring.stored_actions import THE_ACTION, fit_action
from objectives.scoring.workspace import Workspace

PRESENT = "_present"
"""The key of a mask that `working_copy` adds. It is false for absent agents and for placeholder rows."""


class Step(NamedTuple):
    """The inputs of the actor's loss."""

    batch: TensorDictBase
    stored: TensorDictBase  # the batch before any network wrote into it
    masks: Masks
    advantage: Tensor  # with a last dimension of 1, as in TorchRL
    shape: torch.Size  # of the decisions


def keys_of(keys: Any) -> list[Key]:
    return [as_key("A key", key) for key in ([keys] if isinstance(keys, str | tuple) else keys)]


def group_of(batch: TensorDictBase, keys: Any) -> Key | None:
    """Return the key of the sub-TensorDict that holds all actions, if it has a dimension of agents."""
    actions = [path(key) for key in keys_of(keys.action)]
    for depth in range(1, len(actions[0])):
        names = actions[0][:depth]
        if (group := lookup(batch, names)) is not None and group.ndim > batch.ndim:
            return join(names) if all(action[:depth] == names for action in actions) else None
    return None


def working_copy(given: TensorDictBase, keys: Any, default_masks: bool) -> TensorDictBase:
    """Return a shallow copy in which the agents' advantage, target and value are also at the root."""
    check_type("The batch", given, TensorDictBase, "a TensorDict")
    batch = stand_in(given, Steps()) if 0 in given.shape else given.copy()
    group = group_of(batch, keys)
    if group is not None:
        for key in keys_of([keys.advantage, keys.value_target, keys.value]):
            if key not in batch and join(group, key) in batch:
                batch.set(key, batch.get(join(group, key)))
        if default_masks and join(group, "mask") in Agents(group).masks_in(batch):
            batch.set(PRESENT, batch.get(join(group, "mask")))
    if default_masks and lookup(batch, "mask") is not None and "mask" in Steps().masks_in(batch):
        present = batch.get(PRESENT, None)  # split_trajectories writes this mask
        unpadded = batch.get("mask").reshape(batch.shape)
        batch.set(PRESENT, unpadded if present is None else present & align(unpadded, present))
    if 0 in given.shape:
        batch.set(PRESENT, torch.zeros(batch.shape, dtype=torch.bool, device=device_of(batch)))
    return batch


def mark_sequences(networks: list[Any], batch: TensorDictBase, stored: TensorDictBase, masks: Masks) -> None:
    """Make `is_init` true wherever a recurrent network's sequence begins, so that any order is right."""
    for network in networks:
        if network is not None and (key := sequence_flag(network, batch)) is not None:
            view = BatchView(stored, Steps(mask=None))
            valid = masks.selection(stored.get(key).new_zeros(stored.shape))
            batch.set(key, batch.get(key) | sequence_starts(network, stored.get(key), view, valid))


def as_column(entry: Tensor, batch: TensorDictBase, keys: Any) -> Tensor:
    """Add the last dimension of 1 that TorchRL's estimators write, if `entry` lacks it."""
    group = group_of(batch, keys)
    flat = entry.shape == batch.shape or (group is not None and entry.shape == batch.get(group).shape)
    return entry.unsqueeze(-1) if flat else entry


def for_each_agent(entry: Tensor, batch: TensorDictBase, keys: Any) -> Tensor:
    """Repeat an entry that the team shares for each agent."""
    group = group_of(batch, keys)
    if group is None or entry.shape != (*batch.shape, 1):
        return entry
    return entry.unsqueeze(-1).expand(*batch.get(group).shape[: batch.ndim + 1], 1)


def aligned(keys: Any, advantage: Tensor, live: Tensor) -> Tensor:
    """Shape the advantage to multiply `live`, or refuse it if broadcasting would pair the wrong steps."""
    if advantage.ndim < live.ndim and advantage.shape == (*live.shape[: advantage.ndim - 1], 1):
        return align(advantage, live)
    wider = [a > b for a, b in zip(advantage.shape, live.shape, strict=False) if a != b]
    if advantage.ndim != live.ndim or (any(wider) and not all(wider)):
        raise ValueError(
            f"{show(keys.advantage)} has shape {list(advantage.shape)}, but the log-probs have "
            f"{list(live.shape)}. Give it one value for each, or for each sample, and a last dimension of 1."
        )
    return advantage


def no_advantage(batch: TensorDictBase, keys: Any) -> Exception:
    cause = "Critic network is not specified" if "next" in batch else 'The batch has no "next"'
    advice = f"{cause}, cannot compute advantage within forward. Run GAE first."
    return _NoAdvantage(*missing([keys.advantage], batch, advice).args)


class _NoAdvantage(KeyError, RuntimeError):
    """Both kinds of error, since we raise `KeyError` for a missing key and TorchRL `RuntimeError`."""


def live_log_probs(
    actor: Any, dist: Any, batch: TensorDictBase, actions: list[Key], masks: Masks
) -> dict[Key, Tensor]:
    """Return each head's log-prob of its stored action."""
    heads = heads_of(dist, actions[0])
    places = _stored_action_keys(actor, list(heads), actions, batch)
    return {key: log_prob_of(head, batch, places[key], masks) for key, head in heads.items()}


def _stored_action_keys(actor: Any, heads: list[Key], named: list[Key], batch: Any) -> dict[Key, Key]:
    """Map each head to the key of its stored action: its own key, unless `set_keys` named another."""
    if set(heads) != set(named):
        own = keys_of(getattr(actor, "dist_sample_keys", heads))
        fits = set(own) == set(heads) and len(named) == len(own)
        if fits and all(isinstance(lookup(batch, key), Tensor) for key in named):
            return dict(zip(own, named, strict=True))
    return dict(zip(heads, heads, strict=True))


def old_log_prob(batch: TensorDictBase, keys: Any, live: Any, shape: torch.Size) -> Tensor:
    """Return the stored log-prob for each ratio. A composite action's heads are summed to `shape`."""
    advice = "Build the actor with return_log_prob=True, or name its key: set_keys(sample_log_prob=...)."
    named = keys_of(keys.sample_log_prob)
    if isinstance(live, Tensor) and len(named) == 1:
        old = constant(read(batch, named[0], advice))
        if same_but_for_ones(old.shape, live.shape):
            return old.reshape(live.shape)
        if old.shape == live.shape[: old.ndim] and old.ndim >= len(shape):
            return old
        if same_but_for_ones(old.shape, shape) and live.shape[: len(shape)] == shape:
            return old.reshape(shape)
        raise _other_shape(named[0], old, live)
    heads = named if isinstance(live, Tensor) else list(live.keys(True, True))
    if len(named) != len(heads):
        joint = len(named) == 1 and named[0] not in heads and read(batch, named[0], advice)
        # An aggregated log-prob has summed the agents too, and then cannot serve.
        named = named if joint is not False and joint.shape[: len(shape)] == shape else heads
    stored = {key: read(batch, key, advice) for key in named}
    for key in () if isinstance(live, Tensor) else heads:
        if key in stored and stored[key].numel() > live.get(key).numel():
            raise _other_shape(key, stored[key], live.get(key))
    return add_up([sum_to_shape(key, entry, shape).detach() for key, entry in stored.items()])


def _other_shape(key: Key, old: Tensor, live: Tensor) -> ValueError:
    return ValueError(
        f"{show(key)} has shape {list(old.shape)}, but the actor gives {list(live.shape)}. "
        "Store the log-prob as the actor wrote it."
    )


def at_stored_actions(old: Tensor, actor: Any, dist: Any, batch: TensorDictBase, keys: Any) -> Tensor:
    """Return the old log-prob, with the collector's replaced where a tanh saturated."""
    named = keys_of(keys.action)
    live = heads_of(dist, named[0])
    if batch.ndim == 0 or not any(isinstance(head, TanhNormal) for head in live.values()):
        return old
    draws = [stage for stage in stages_of(actor) if isinstance(stage, Draw)]
    heads = heads_if_stored(
        draws, Workspace(BatchView(batch, Steps(mask=None)), Selection(None, batch.shape))
    )
    if not heads or len(heads) != len(live):
        return old
    places = _stored_action_keys(actor, list(heads), named, batch)
    total = functools.partial(sum_to_shape, "log_prob", shape=old.shape)
    actions = [
        fit_action(key, read(batch, places[key], THE_ACTION), heads[key].action_shape) for key in heads
    ]
    return unrounded(
        old, [(head, action, total) for head, action in zip(heads.values(), actions, strict=True)]
    )


def critic_values(loss: Any, batch: TensorDictBase) -> tuple[Any, Any, Any]:
    """Return the target, the live value and the stored value. The last is `None` without `clip_value`."""
    critic, keys, clip = loss.critic_network, loss.tensor_keys, loss.clip_value
    target = read(batch, keys.value_target, "Run GAE first, or name its key: set_keys(value_target=...).")
    old = batch.get(keys.value, None) if clip else None
    if clip and old is None:
        raise KeyError(
            f"clip_value is set to {clip}, but the key {keys.value} was not found in the input tensordict. "
            f"Make sure that the value_key passed to {loss.algorithm} exists in the input tensordict."
        )
    old = old if old is None else old.detach()  # a nested one is also copied, before the critic writes there
    value = read(critic(batch), _value_key(critic, batch, keys), "The critic must write it.")
    if not isinstance(value, Tensor):
        return target, value, old
    found = [widen(as_column(x, batch, keys)) for x in (target, value, value if old is None else old)]
    if len({x.shape for x in found}) > 1:
        found = [for_each_agent(x, batch, keys) for x in found]
    for key, entry in ((keys.value_target, found[0]), (keys.value, found[2])):
        if entry.shape != found[1].shape:
            raise ValueError(
                f"{show(key)} has shape {list(entry.shape)}, but the critic gives {list(value.shape)}. "
                "Compute it with this critic."
            )
    return found[0], found[1], None if old is None else found[2]


def _value_key(critic: nn.Module, batch: TensorDictBase, keys: Any) -> Key:
    """Find the key that the critic writes. Under any other, we would read the stored value as live."""
    written, key = keys_out(critic), as_key("value", keys.value)
    for place in (key, join(group_of(batch, keys) or (), key)):
        if not written or any(overlap(place, name) for name in written):
            return place
    raise KeyError(
        f"The critic does not write {show(key)}; its out_keys are {show_all(written)}. "
        "Name the key that it does write: set_keys(value=...)."
    )
