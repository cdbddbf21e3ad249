"""The samples of a batch, or of all ranks' batches, sorted into groups."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from objectives._utils.distributed import Group, list_over, rank
from objectives._utils.internals import is_read_from_a_buffer
from objectives._utils.keys import Key, show
from objectives.advantages.ids import group_ids
from objectives.batch.rewards import check_nothing_lost, lost_reward, sample_reward
from objectives.batch.view import BatchView


class Groups:
    """The rewards of all unmasked samples, flat, with each one's group. All ranks hold the same.

    Attributes:
        rewards: `[samples, columns]`, a column for each kind of reward. With `gaps`, NaN where one lacks.
        lengths: `[samples, 1]`, how many decisions each has.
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
        device = rewards.device
        self._shape = view.batch.shape
        self._real = view.real().of_sequences().dense(device).reshape(-1)
        decisions = view.decisions().dense(device)
        lengths = (decisions.sum(-1) if view.has_sequences else decisions).reshape(-1, 1).to(rewards.dtype)
        rows = self._real.nonzero().squeeze(-1)
        table = torch.cat([lengths, rewards.reshape(len(lengths), len(names))], 1)[rows]
        mine = (table if group is None else table.cpu(), group_ids(view, rows), rows.tolist())
        lost = next(filter(None, (lost_reward(view, name) for name in dict.fromkeys(names))), None)
        tables, ids, places, faults = zip(*list_over((*mine, lost), group), strict=True)
        # Checked after the exchange, so that every rank raises and none is left waiting.
        for fault in filter(None, faults):
            raise fault
        for other, (table, place) in enumerate(zip(tables, places, strict=True)):
            _check_finite(table[:, 1:], names, place, "" if group is None else f" of rank {other}", gaps)
        table = torch.cat(tables).to(device)
        self.lengths, self.rewards = table[:, :1], table[:, 1:]
        self._index = numbered(ids).to(device)
        start = sum(len(place) for place in places[: rank(group)])
        self._mine = slice(start, start + len(rows))

    def among(self, rows: Tensor, column: int) -> "Groups":
        """One kind of reward, as if there were only these samples. It has no `local`."""
        some = copy.copy(self)
        some.rewards, some.lengths = self.rewards[rows, column, None], self.lengths[rows]
        some._index = self._index[rows].unique(return_inverse=True)[1]
        return some

    def sum(self, x: Tensor) -> Tensor:
        """For each sample, the sum of `x` over its group."""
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
        """For each sample, whether all rewards of its group are equal."""
        return self.sum(self.above_lowest()) == 0

    def centred(self) -> Tensor:
        shifted = self.above_lowest()
        return shifted - self.sum(shifted) / self.size()

    def local(self, x: Tensor) -> Tensor:
        """This rank's share of one value per sample, in the batch's shape, with 0 at masked samples."""
        out = x.new_zeros(self._real.shape)
        out[self._real] = x.reshape(-1)[self._mine]
        return out.reshape(self._shape)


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
    _check_finite(torch.where(real, rewards, 0), names, range(len(rewards)), "")


def unusable(rewards: Tensor) -> Tensor:
    """Which of `[samples, columns]` are infinite, or NaN in a sample that has no other reward."""
    return rewards.isinf() | rewards.isnan().all(1, keepdim=True)


def _check_finite(
    rewards: Tensor, names: Sequence[Key], rows: Sequence[int], where: str, gaps: bool = False
) -> None:
    for row, column in (unusable(rewards) if gaps else ~rewards.isfinite()).nonzero()[:1].tolist():
        raise ValueError(
            f"{show(names[column])} is {rewards[row, column].item()} in row {rows[row]}{where}. If it could "
            "not be computed, set the row's mask to false, which also keeps it out of its group's baseline."
        )


def numbered(ids: Sequence[Any]) -> Tensor:
    """Ids of any kind, from all ranks, as 0, 1, 2 and so on."""
    if isinstance(ids[0], Tensor):
        return torch.cat(list(ids)).unique(return_inverse=True)[1]
    seen: dict[Any, int] = {}
    return torch.tensor(
        [seen.setdefault(label, len(seen)) for part in ids for label in part], dtype=torch.long
    )
