"""The episodes of a batch, or of all ranks' batches, sorted into groups."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from objectives._utils.distributed import Group, list_over
from objectives._utils.internals import is_read_from_a_buffer
from objectives._utils.keys import Key, show
from objectives.batch.ids import numbered, read_ids
from objectives.batch.rewards import check_nothing_lost, check_turns_are_paid, lost_reward, sample_reward
from objectives.batch.turns import Turns
from objectives.batch.view import BatchView


class Groups:
    """The rewards of all unmasked episodes, with each one's group. All ranks hold the same.

    Attributes:
        rewards: `[episodes, columns]`, a column for each kind of reward. With `gaps`, NaN where one lacks.
        lengths: `[episodes, 1]`, how many decisions each has.
    """

    def __init__(
        self, view: BatchView, rewards: Tensor, names: Sequence[Key], group: Group, gaps: bool = False
    ) -> None:
        if is_read_from_a_buffer():
            raise ValueError(
                "As a replay buffer's transform, a group baseline would see only the answers that are "
                "sampled. Run it on whole groups before buffer.extend, or let the buffer run it then: "
                "buffer.append_transform(module, invert=True)."
            )
        turns = self._turns = Turns(view, group)
        for name in dict.fromkeys(names):
            check_turns_are_paid(view, name, turns)
        lost = next(filter(None, (lost_reward(view, name) for name in dict.fromkeys(names))), None)
        mine = read_ids(view, view.layout.group_id, turns.rows)
        ids, faults = zip(*list_over((mine, lost), group), strict=True)
        # Checked after the exchange, so that every rank raises and none is left waiting.
        for fault in filter(None, faults):
            raise fault
        decisions = view.decisions().dense(rewards.device)
        lengths = (decisions.sum(-1) if view.has_sequences else decisions).reshape(-1, 1).to(rewards.dtype)
        table = turns.gathered(torch.cat([lengths, rewards.reshape(len(lengths), len(names))], 1))
        _check_finite(table[:, 1:], names, turns.name, gaps)
        lacking = table.isnan().long()
        turns.once(lacking, "has a reward that is NaN in only some turns. Make it NaN in all or in none.")
        index = turns.per_episode(numbered(ids), "amin")
        totals = turns.per_episode(table)
        self._of_turns = table[:, 1:]
        self.lengths, self.rewards, self._index = totals[:, :1], totals[:, 1:], index.to(table.device)

    def given(self, column: int, key: Key) -> Tensor:
        """A column that is a baseline for the whole episode, whether each turn repeats it or one holds it."""
        turns, baseline = self._turns, self._of_turns[:, column]
        lowest, highest = turns.per_episode(baseline, "amin"), turns.per_episode(baseline, "amax")
        given = torch.where(highest == 0, lowest, highest)
        differs = (baseline != 0) & (baseline != given[turns.episode])
        turns.refuse(differs, f"has several values of {show(key)}. Store one baseline for the whole episode.")
        return given.unsqueeze(-1)

    def among(self, rows: Tensor, column: int) -> "Groups":
        """One kind of reward, as if there were only these episodes. It has no `local`."""
        some = copy.copy(self)
        some.rewards, some.lengths = self.rewards[rows, column, None], self.lengths[rows]
        some._index = self._index[rows].unique(return_inverse=True)[1]
        return some

    def sum(self, x: Tensor) -> Tensor:
        """For each episode, the sum of `x` over its group."""
        return torch.zeros_like(x).index_add_(0, self._index, x)[self._index]

    def size(self) -> Tensor:
        return self.sum(torch.ones_like(self.lengths))

    def above_lowest(self) -> Tensor:
        """Each reward less its group's lowest: exactly 0 for equal rewards, which no mean would leave."""
        index = self._index.unsqueeze(-1).expand_as(self.rewards)
        lowest = torch.zeros_like(self.rewards).scatter_reduce_(
            0, index, self.rewards, "amin", include_self=False
        )
        return self.rewards - lowest[self._index]

    def is_uniform(self) -> Tensor:
        """For each episode, whether all rewards of its group are equal."""
        return self.sum(self.above_lowest()) == 0

    def centred(self) -> Tensor:
        shifted = self.above_lowest()
        return shifted - self.sum(shifted) / self.size()

    def local(self, x: Tensor) -> Tensor:
        """Each episode's value at its samples on this rank, in the batch's shape, and 0 at masked ones."""
        return self._turns.local(x.reshape(-1)[self._turns.episode])


def _leave_one_out(groups: Groups) -> Tensor:
    return groups.centred() * groups.size() / (groups.size() - 1).clamp_min(1)


def _length_weighted(groups: Groups) -> Tensor:
    shifted = groups.above_lowest()
    weights = torch.where(groups.sum(groups.lengths) > 0, groups.lengths, 1)
    return shifted - groups.sum(weights * shifted) / groups.sum(weights)


# Each gives the rewards less that baseline.
BASELINES: dict[str, Callable[[Groups], Tensor]] = {
    "mean": Groups.centred,
    "leave_one_out": _leave_one_out,
    "length_weighted": _length_weighted,
}


def sample_rewards(view: BatchView, keys: Sequence[Key]) -> Tensor:
    """`[samples, len(keys)]`. A reward per decision is summed over its sample."""
    valid = view.decisions()
    return torch.stack([sample_reward(view, key, valid).reshape(-1) for key in keys], 1)


def check_rewards(view: BatchView, rewards: Tensor, names: Sequence[Key]) -> None:
    for name in names:
        check_nothing_lost(view, name)
    real = view.real().of_sequences().dense(rewards.device).reshape(-1, 1)
    _check_finite(torch.where(real, rewards, 0), names, "row {}".format)


def unusable(rewards: Tensor) -> Tensor:
    """Which of `[samples, columns]` are infinite, or NaN in a sample that has no other reward."""
    return rewards.isinf() | rewards.isnan().all(1, keepdim=True)


def _check_finite(
    rewards: Tensor, names: Sequence[Key], name: Callable[[int], str], gaps: bool = False
) -> None:
    for row, column in (unusable(rewards) if gaps else ~rewards.isfinite()).nonzero()[:1].tolist():
        raise ValueError(
            f"{show(names[column])} is {rewards[row, column].item()} in {name(row)}. If it could not be "
            "computed, set its episode's mask to false, which also keeps it out of its group's baseline."
        )
