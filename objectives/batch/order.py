"""Reads the order of a batch's steps from what they hold.

The flags show only some of the places where a trajectory breaks off. A rollout that was flattened or joined
has others. But a step holds the following step's state under `next`, so comparing the two shows them all.

Only `is_as_flagged` also runs on a device's tensors. The rest works on the host, with NumPy.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from objectives._utils.checks import BatchFault

Array = Any  # of NumPy, or a tensor
_MANY_STEPS = 1024  # a few of this many stand for all
_FEW_STEPS = 8  # fewer links than this are no pattern
_IN_ORDER = (
    "Compute the advantages on the rollout as it was collected, before it is shuffled or sampled. Time must "
    'be the last batch dimension, or the one named "time".'
)


@dataclass
class Witness:
    """An entry that each step holds twice, as one number for each agent or as one in all: `[*B, agents]`.

    Attributes:
        name: How a message calls it.
        now: The number for the step's own entry.
        after: The number for its entry under `next`.
        tolerance: How far two numbers may differ and still be the same, if at all.
        ended: The agents whose own episode ends with the step.
        turns: The agents that act in the step. The entries of the others may hold anything.
    """

    name: str
    now: Array
    after: Array
    tolerance: Any = None
    ended: Array | None = None
    turns: Array | None = None

    def leads_on(self, dim: int) -> Array:
        """Where a step leads to the state of its neighbour along `dim`."""
        differs = self._differ(self.after, shifted(self.now, dim))
        if self.ended is not None:
            differs &= ~self.ended
        if self.turns is not None:
            differs &= shifted(self.turns, dim)
        return ~_any(differs)

    def tells(self, dim: int) -> Array:
        """Where `leads_on` has compared anything."""
        return True if self.turns is None else _any(shifted(self.turns, dim))

    def moves(self) -> Array:
        """Where a step changes the state. Only there does an equal neighbour prove anything."""
        return _any(self._differ(self.after, self.now))

    def _differ(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return a != b if self.tolerance is None else abs(a - b) > self.tolerance


@dataclass
class Steps:
    """What is known about each step. Every array begins with the batch's dimensions.

    Attributes:
        ended: Whether the episode ends with the step, for all agents.
        first: Whether the step says that it begins a sequence.
        present: False on padding.
        ids: The trajectory ids.
        renumbered: Where the id changes only because a single agent is done.
        index: The places in a replay buffer, in a flat batch.
        time: The dimension named `"time"`.
        from_env: Whether a TorchRL environment made the steps, so that their `next` entries are real.
    """

    ended: Array
    first: Array | None
    present: Array | None
    ids: Array | None
    renumbered: Array | None
    index: Array | None
    time: int | None
    from_env: bool

    @property
    def dims(self) -> list[int]:
        """The dimensions that may be time, the likeliest first."""
        return [self.time] if self.time is not None else list(reversed(range(self.ended.ndim)))

    @property
    def may_be_joined(self) -> bool:
        """Whether it is a flat batch that has lost both the name of its dimension and its ids."""
        return self.from_env and self.ended.ndim == 1 and self.time is None and self.ids is None

    def links(self, dim: int) -> Array:
        """The steps that, by the flags and the mask, lead to their neighbour along `dim`."""
        links = ~self.ended
        if self.first is not None:
            links &= ~shifted(self.first, dim)
        if self.present is not None:
            links &= self.present & shifted(self.present, dim)
        links[(slice(None),) * dim + (-1,)] = False
        return links

    def ends_twice(self, dim: int) -> Array:
        """In a plain rollout, the last steps of longer episodes whose neighbour ends an episode too."""
        if not self.from_env or self.ids is not None or self.present is not None:
            return np.False_
        return self.ended & shifted(self.ended, dim) & shifted(self.links(dim), dim, -1)

    def same_id(self, links: Array, dim: int) -> Array:
        """Those of the `links` that stay within one trajectory."""
        if self.ids is None:
            return links
        same = self.ids == shifted(self.ids, dim)
        return links & (same if self.renumbered is None else same | self.renumbered)


def shifted(x: Array, dim: int, by: int = 1) -> Array:
    """At each step, what lies `by` steps later along `dim`. Past the end of a row, it holds anything."""
    if not isinstance(x, np.ndarray):
        return x.roll(-by, dim)
    flat, step = x.reshape(-1), by * math.prod(x.shape[dim + 1 :])  # np.roll is slow on short rows
    return np.concatenate((flat[step:], flat[:step])).reshape(x.shape)


def is_as_flagged(steps: Steps, witnesses: list[Witness]) -> tuple[Array, Array]:
    """The usual case: the steps that the flags and ids link, and whether every witness confirms them all."""
    dim = steps.dims[0]
    links = steps.links(dim)
    follows = steps.same_id(links, dim)
    proof = sum((follows & each.moves() & each.tells(dim)).sum() for each in witnesses)
    doubts = sum((follows & ~each.leads_on(dim)).sum() for each in witnesses)
    doubts += steps.ends_twice(dim).sum()
    return follows, (proof > 0) & (doubts == 0) & (4 * follows.sum() >= 3 * links.sum())


def by_values(steps: Steps, value: np.ndarray, next_value: np.ndarray) -> np.ndarray | None:
    """The same from a critic's values alone, if they change at every step, along the last dimension."""
    dim = steps.dims[0]
    links = steps.links(dim)
    follows = steps.same_id(links, dim)
    now, after = value.reshape(-1), next_value.reshape(-1)
    agents = now.size // links.size
    doubtful = after[:-agents] != now[agents:]
    doubtful |= after[:-agents] == now[:-agents]
    doubtful &= (follows.reshape(-1) if agents == 1 else follows.repeat(agents))[:-agents]
    count = np.count_nonzero(follows)
    are_most = count if follows is links else 2 * count > np.count_nonzero(links)
    is_sure = are_most and not (np.count_nonzero(doubtful) or np.count_nonzero(steps.ends_twice(dim)))
    return follows if is_sure else None


def are_unrelated(steps: Steps, value: np.ndarray, next_value: np.ndarray, tolerance: float) -> bool:
    """Whether the first next values of a large batch of rows are no step's value, and so show no order."""
    shape = steps.ended.shape
    if len(shape) < 2 or shape[-1] < 4 or value.size < _MANY_STEPS:
        return False
    agents = value.size // steps.ended.size
    for place in (0, agents, 2 * agents):
        after = next_value.item(place)
        for later in (agents, agents * shape[-1]):
            if abs(after - value.item((place + later) % value.size)) <= tolerance * (1 + abs(after)):
                return False
        if np.count_nonzero(value == after):
            return False
    return True


def _any(flags: Array) -> Array:
    return flags[..., 0] if flags.shape[-1] == 1 else flags.any(-1)


def by_states(steps: Steps, witnesses: list[Witness]) -> tuple[int, np.ndarray]:
    """The dimension of time, and the steps that their neighbour along it continues."""
    alive = ~steps.ended if steps.present is None else ~steps.ended & steps.present
    moves = [witness.moves() & alive for witness in witnesses]
    changing = any(each.any() for each in moves)
    for dim in steps.dims if changing else steps.dims[:1]:
        links, agreeing, proven = steps.links(dim), [], False
        for witness, moved in zip(witnesses, moves, strict=True):
            leads = witness.leads_on(dim)
            telling = (links & moved if moved.any() else links) & witness.tells(dim)
            if 2 * np.count_nonzero(leads & telling) > np.count_nonzero(telling):
                agreeing.append((witness, leads))
                proven |= bool(moved.any()) or not changing
        if proven:
            links = steps.same_id(links, dim)
            follows = np.logical_and.reduce([links, *(leads for _, leads in agreeing)])
            _check_joins(steps, [witness for witness, _ in agreeing], dim, links, follows)
            _check_not_padded(steps, witnesses, dim)
            return dim, follows
    links = steps.links(steps.dims[0])
    if steps.ids is not None and len(np.unique(steps.ids)) == steps.ids.size:
        return by_flags(steps, blind=False)  # each step is all that the batch has of its trajectory
    for witness, moved in zip(witnesses, moves, strict=True):
        _check_not_shuffled(steps, witness, links & (moved if changing else ~witness.leads_on(steps.dims[0])))
    return by_flags(steps, blind=not witnesses)


def by_flags(steps: Steps, blind: bool) -> tuple[int, np.ndarray]:
    """The same where no state tells. `blind` says that the batch holds no next state at all."""
    dim = steps.dims[0]
    links = steps.links(dim)
    follows = steps.same_id(links, dim)
    count = np.count_nonzero(links)
    broken = 0 if follows is links else count - np.count_nonzero(follows)
    if count >= (2 if steps.from_env else _FEW_STEPS) and 4 * broken > count:
        trajectories = len(np.unique(steps.ids))
        # Short slices change their id often too, but only a shuffle scatters each trajectory.
        is_scattered = 2 * broken > count or broken > 2 * trajectories
        if is_scattered and trajectories < links.size:  # one step of each is what a collector may give
            raise _fault(f"The trajectory id changes at {broken} of {count} steps where no episode ends.")
    if steps.index is not None:
        jumps = np.count_nonzero(links & ((np.roll(steps.index, -1, 0) - steps.index).sum(-1) != 1))
        if 2 * jumps > count:
            raise _fault('By "index", a replay buffer drew these steps one by one.')
    elif blind and steps.may_be_joined and count:
        raise _cannot_tell("It has no next observations")
    return dim, follows


def _check_not_shuffled(steps: Steps, witness: Witness, unexplained: np.ndarray) -> None:
    """An entry that never leads on was changed after collection, unless its next states lie elsewhere."""
    count = np.count_nonzero(unexplained)
    if not count:
        return
    elsewhere = np.count_nonzero(np.isin(witness.after[unexplained].sum(-1), witness.now.sum(-1)))
    if witness.tolerance is not None:  # values that are typed by hand repeat by chance
        shuffled = count >= _FEW_STEPS and 2 * elsewhere > count
    else:
        shuffled = elsewhere > 0 or (steps.from_env and steps.ended.ndim == 1 and steps.ids is None)
    if shuffled:
        found = f"At most steps, {witness.name} is not what the following step begins with."
        raise _fault(f"{found} If you changed it after collecting, change the root's in the same way.")


def _check_not_padded(steps: Steps, witnesses: list[Witness], dim: int) -> None:
    """`rollout(break_when_all_done=True)` repeats a finished copy's last step, and writes no mask."""
    twice = steps.ends_twice(dim)
    for each in witnesses if twice.any() else ():
        twice = twice & ~_any((each.now != shifted(each.now, dim)) | (each.after != shifted(each.after, dim)))
    if not twice.any():
        return
    # Where states repeat this happens by chance too, but there the episodes go on afterwards.
    go_on = np.diff(steps.ended.view(np.int8), axis=dim) < 0
    if steps.may_be_joined or (steps.ended.size > steps.ended.shape[dim] and not go_on.any()):
        raise BatchFault(
            "time_order",
            "An episode's last step is repeated, as rollout(break_when_all_done=True) pads a batch. Mask the "
            'copies in the rollout as it was collected: done = batch["next", "done"][..., 0].long(); '
            'batch["mask"] = done.cumsum(-1) - done == 0',
        )


def _check_joins(
    steps: Steps, witnesses: list[Witness], dim: int, links: np.ndarray, follows: np.ndarray
) -> None:
    """Where states repeat, one trajectory may stop in the very state in which the next one starts."""
    joins = links & ~follows
    has_ids = steps.ids is not None or steps.index is not None
    is_joined = 4 * np.count_nonzero(joins) > np.count_nonzero(links) if has_ids else joins.any()
    if witnesses[0].tolerance is not None or not (is_joined or steps.may_be_joined):
        return
    now = np.add.reduce([each.now.sum(-1) for each in witnesses])
    after = np.add.reduce([each.after.sum(-1) for each in witnesses])
    starts = shifted(joins, dim, -1)
    starts.flat[0] = True
    moved = follows & (after != now)
    if np.isin(now[starts], after[moved if moved.any() or not steps.may_be_joined else follows]).any():
        raise _cannot_tell("Its states repeat")


def _fault(found: str) -> BatchFault:
    return BatchFault("time_order", f"The steps are not in time order. {found} {_IN_ORDER}")


def _cannot_tell(reason: str) -> BatchFault:
    return BatchFault(
        "time_order",
        f"This batch may hold several trajectories end to end. {reason}, so nothing shows where one stops. "
        f'{_IN_ORDER} Or store each step\'s trajectory id as "traj_ids".',
    )
