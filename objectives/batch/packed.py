"""Selections in rows that hold several sequences. Every shape is fixed, so that no device has to wait."""

import torch
from torch import Tensor

from objectives._utils.keys import Key, show
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.selection import Selection


class PackedSelection(Selection):
    """What is per sequence is repeated along it, and the first selected token stands for the sequence.

    Attributes:
        index: `[B, T]`, the number of each token's sequence within its row.
    """

    def __init__(self, mask: Tensor | None, index: Tensor) -> None:
        super().__init__(mask, index.shape, True)
        self.index = index

    @classmethod
    def of(cls, key: Key, positions: Tensor, attended: Selection) -> "PackedSelection":
        """All tokens. A 0 on padding begins nothing, since many collators leave one there."""
        if positions.is_floating_point() or not same_but_for_ones(positions.shape, attended.shape):
            raise ValueError(
                f"{show(key)} is {positions.dtype} of shape {list(positions.shape)}, but must hold a whole "
                f"number per token, {list(attended.shape)}. Or turn it off: Tokens(position_ids=None)."
            )
        starts = attended.only(positions.reshape(attended.shape) == 0).dense(positions.device)
        return cls(None, starts.cumsum(1) - starts[:, :1].long())

    def only(self, keep: Tensor | None) -> "PackedSelection":
        return PackedSelection(super().only(keep).mask, self.index)

    def lengths(self) -> Tensor:
        return self.sequence_sum(torch.ones_like(self.index))

    def of_sequences(self) -> Selection:
        columns = torch.arange(self.shape[1], device=self.index.device).expand(self.shape)
        return Selection(columns == self._first(columns), self.shape)

    def sequence_sum(self, x: Tensor) -> Tensor:
        x = self.blank(x.long() if x.dtype is torch.bool else x)
        return torch.zeros_like(x).scatter_add(1, self.index, x).gather(1, self.index)

    def latest(self, device: torch.device) -> Tensor:
        column = super().latest(device)
        return torch.where(self.index.gather(1, column.clamp_min(0)) == self.index, column, -1)

    def is_repeated(self, x: Tensor) -> Tensor:
        """Where `x` is the same at all selected tokens of the sequence, as an entry per sample is."""
        columns = torch.arange(self.shape[1], device=self.index.device).expand(self.shape)
        return self.sequence_sum(x != x.gather(1, self._first(columns).clamp_max(self.shape[1] - 1))) == 0

    def _first(self, columns: Tensor) -> Tensor:
        """The column of each sequence's first selected token, or one past the last column."""
        beyond = torch.full_like(self.index, self.shape[1])
        selected = torch.where(self.dense(columns.device), columns, beyond)
        return beyond.scatter_reduce(1, self.index, selected, "amin").gather(1, self.index)
