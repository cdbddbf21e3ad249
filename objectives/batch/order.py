"""Reads the order of a batch's steps from what they hold. It works on the host, with NumPy.

The flags show only some of the places where a trajectory breaks off. A rollout that was flattened or joined
has others. But a step holds the following step's state under `next`, so comparing the two shows them all.
"""

from dataclasses import dataclass

import numpy as np

from objectives._utils.checks import BatchFault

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
        tolerance: How far two numbers may differ and still be the same.
        ended: The agents whose own episode ends with the step.
        turns: The agents that act in the step. The entries of the others may hold anything.
    """

    name: str
    now: np.ndarray
    after: np.ndarray
    tolerance: float = 0.0
    ended: np.ndarray | None = None
    turns: np.ndarray | None = None

    def leads_on(self, dim: int) -> np.ndarray:
        """Where a step leads to the state of its neighbour along `dim`."""
        differs = self._differ(self.after, np.roll(self.now, -1, dim))
        if self.ended is not None:
            differs &= ~self.ended
        if self.turns is not None:
            differs &= np.roll(self.turns, -1, dim)
        return ~differs.any(-1)

    def tells(self, dim: int) -> np.ndarray | np.bool_:
        """Where `leads_on` has compared anything."""
        return np.True_ if self.turns is None else np.roll(self.turns, -1, dim).any(-1)

    def moves(self) -> np.ndarray:
        """Where a step changes the state. Only there does an equal neighbour prove anything."""
        return self._differ(self.after, self.now).any(-1)

    def _differ(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.abs(a - b) > self.tolerance if self.tolerance else a != b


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

    ended: np.ndarray
    first: np.ndarray | None
    present: np.ndarray | None
    ids: np.ndarray | None
    renumbered: np.ndarray | None
    index: np.ndarray | None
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

    def links(self, dim: int) -> np.ndarray:
        """The steps that, by the flags and the mask, lead to their neighbour along `dim`."""
        links = ~self.ended
        if self.first is not None:
            links &= ~np.roll(self.first, -1, dim)
        if self.present is not None:
            links &= self.present & np.roll(self.present, -1, dim)
        links[(slice(None),) * dim + (-1,)] = False
        return links

    def new_id(self, dim: int) -> np.ndarray | np.bool_:
        """The steps whose neighbour belongs to another trajectory."""
        if self.ids is None:
            return np.False_
        changes = self.ids != np.roll(self.ids, -1, dim)
        return changes if self.renumbered is None else changes & ~self.renumbered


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
            links &= ~steps.new_id(dim)
            follows = np.logical_and.reduce([links, *(leads for _, leads in agreeing)])
            _check_joins(steps, [witness for witness, _ in agreeing], dim, links, follows)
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
    follows = links & ~steps.new_id(dim)
    count, broken = np.count_nonzero(links), np.count_nonzero(links) - np.count_nonzero(follows)
    if steps.ids is not None and count >= _FEW_STEPS and 4 * broken > count:
        trajectories = len(np.unique(steps.ids))
        # Short slices change their id often too, but only a shuffle scatters each trajectory.
        if trajectories < steps.ids.size and (2 * broken > count or broken > 2 * trajectories):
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
    if witness.tolerance:  # values that are typed by hand repeat by chance
        shuffled = count >= _FEW_STEPS and 2 * elsewhere > count
    else:
        shuffled = elsewhere > 0 or (steps.from_env and steps.ended.ndim == 1 and steps.ids is None)
    if shuffled:
        raise _fault(f"At most steps, {witness.name} is not what the following step begins with.")


def _check_joins(
    steps: Steps, witnesses: list[Witness], dim: int, links: np.ndarray, follows: np.ndarray
) -> None:
    """Where states repeat, one trajectory may stop in the very state in which the next one starts."""
    joins = links & ~follows
    has_ids = steps.ids is not None or steps.index is not None
    is_joined = 4 * np.count_nonzero(joins) > np.count_nonzero(links) if has_ids else joins.any()
    if witnesses[0].tolerance or not (is_joined or steps.may_be_joined):
        return
    now = np.add.reduce([each.now.sum(-1) for each in witnesses])
    after = np.add.reduce([each.after.sum(-1) for each in witnesses])
    starts = np.roll(joins, 1, dim)
    starts.flat[0] = True
    if np.isin(now[starts], after[follows & (after != now)]).any():
        raise _cannot_tell("Its states repeat")


def _fault(found: str) -> BatchFault:
    return BatchFault("time_order", f"The steps are not in time order. {found} {_IN_ORDER}")


def _cannot_tell(reason: str) -> BatchFault:
    return BatchFault(
        "time_order",
        f"This batch may hold several trajectories end to end. {reason}, so nothing shows where one stops. "
        f'{_IN_ORDER} Or store each step\'s trajectory id as "traj_ids".',
    )
