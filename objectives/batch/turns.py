"""Works out which rows are the turns of one episode, on this rank and the others (law 15)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives._utils.checks import BatchFault
from objectives._utils.distributed import Group, list_over, rank
from objectives._utils.keys import show
from objectives.batch.ids import numbered, read_ids
from objectives.batch.view import BatchView, device_of
from objectives.functional.scan import discounted_sum, shift_left

_DONE = ("next", "done")


class Turns:
    """The unmasked samples of all ranks, in order. Without `episode_id`, each is an episode of its own.

    Every rank must make the same calls. A batch that holds only a part of an episode is refused.

    Attributes:
        rows: This rank's unmasked samples, in its flattened batch.
        episode: For each sample of all ranks, the number of its episode.
    """

    def __init__(self, view: BatchView, group: Group) -> None:
        self._group, self._shape, self._device = group, view.batch.shape, device_of(view.batch)
        self._key = view.layout.episodes_in(view.batch)
        self.rows = view.real().of_sequences().dense(self._device).reshape(-1).nonzero().squeeze(-1)
        ids = None if self._key is None else read_ids(view, self._key, self.rows)
        done = None if ids is None or view.find(_DONE) is None else view.flag(_DONE).any(-1)[self.rows].cpu()
        key = view.layout.group_id
        groups = None if ids is None or view.find(key) is None else read_ids(view, key, self.rows)
        mine = (self.rows.tolist(), ids, done, groups)
        self._places, ids, done, groups = zip(*list_over(mine, group), strict=True)
        start = sum(map(len, self._places[: rank(group)]))
        self._mine = slice(start, start + len(self.rows))
        if len({each is None for each in ids}) > 1:
            raise BatchFault(
                "episodes", "Only some of the ranks' batches have episode ids. Store them on all."
            )
        self.episode = torch.arange(sum(map(len, self._places))) if self._key is None else numbered(ids)
        if all(each is not None for each in groups):
            self.once(numbered(groups), f"has several values of {show(key)}.")
        self._done = None if any(each is None for each in done) else torch.cat(done)
        if self._done is not None:
            ends = self.per_episode(self._done.long())[self.episode]
            mask = show(next(iter(view.layout.mask_keys()), "a mask"))
            advice = f"Wait for its last turn, or set {mask} to false in its rows."
            self.refuse(ends == 0, f"is cut off: none of its rows is done. {advice}")
            self.refuse(ends > 1, "is done more than once. Give each episode an id of its own.")

    def gathered(self, x: Tensor) -> Tensor:
        """`x`, which has a line for each sample of this batch, for the unmasked samples of all ranks."""
        x = x[self.rows]
        return x if self._group is None else torch.cat(list_over(x.cpu(), self._group)).to(x.device)

    def local(self, x: Tensor) -> Tensor:
        """The reverse for one number per sample: in the batch's shape, with 0 at masked samples."""
        out = x.new_zeros(self._shape.numel())
        out[self.rows] = x.reshape(-1)[self._mine]
        return out.reshape(self._shape)

    def per_episode(self, x: Tensor, how: str = "sum") -> Tensor:
        """The `"sum"`, `"amin"` or `"amax"` of a gathered `x` over each episode."""
        if self._key is None or not len(x):
            return x
        index = self.episode.to(x.device).reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)
        out = x.new_zeros(int(self.episode.max()) + 1, *x.shape[1:])
        return out.scatter_reduce_(0, index, x, how, include_self=False)

    def once(self, x: Tensor, problem: str) -> None:
        """Refuses an episode whose turns do not agree on a gathered `x`."""
        self.refuse(x != self.per_episode(x, "amin")[self.episode], problem)

    def total(self, x: Tensor) -> Tensor:
        """For `[B, 1]`: the sum over each row's episode."""
        return (
            x if self._key is None else self.local(self.per_episode(self.gathered(x))[self.episode])[:, None]
        )

    def later(self, x: Tensor, decay: Tensor) -> Tensor:
        """For `[B, 1]`: y at the episode's next row, or 0, where y = x + decay · (y at the next row)."""
        if self._key is None or not len(self.episode):
            return torch.zeros_like(x)
        episode, order = self.episode.to(x.device).sort(stable=True)
        x, decay = self.gathered(torch.cat([x, decay.to(x.dtype)], 1))[order].T
        ends = episode != shift_left(episode, -1)
        y = discounted_sum(x, decay.masked_fill(ends, 0))
        return self.local(shift_left(y, 0).masked_fill(ends, 0)[order.argsort()])[:, None]

    def to_go(self, x: Tensor, decay: Tensor) -> Tensor:
        """`discounted_sum` along each row and on through its episode. A last column holds what follows."""
        x, decay = pad(x, (0, 1)), pad(decay, (0, 1), value=1)
        if self._key is not None:
            x[:, -1:] = self.later(discounted_sum(x, decay)[:, :1], decay.prod(1, keepdim=True))
        return discounted_sum(x, decay)

    def are_later(self) -> Tensor:
        """For each gathered sample, whether an earlier one belongs to its episode."""
        places = torch.arange(len(self.episode))
        return places > self.per_episode(places, "amin")[self.episode]

    def check_order(self) -> None:
        """Refuses an episode whose rows were shuffled, if their `done` flags show it."""
        if self._done is not None:
            places = torch.arange(len(self.episode))
            early = self._done & (places < self.per_episode(places, "amax")[self.episode])
            self.refuse(early, "goes on after the row that is done. Keep an episode's rows in their order.")

    def refuse(self, samples: Tensor, problem: str) -> None:
        """Raises an error about the episode of the first of these gathered samples, if there is one."""
        for sample in samples.nonzero()[:1, 0].tolist():
            key = show(self._key or "episode_id")
            raise BatchFault("episodes", f"By {key}, the episode of {self.name(sample)} {problem}")

    def name(self, sample: int) -> str:
        """How a message calls one of the gathered samples."""
        other, row = [(other, row) for other, rows in enumerate(self._places) for row in rows][sample]
        return f"row {row}" + ("" if self._group is None else f" of rank {other}")
