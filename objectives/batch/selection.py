"""A set of decisions, with sums and means over it that nothing outside can affect."""

import torch
from torch import Tensor

from objectives._utils.keys import Key, show
from objectives._utils.numerics import align, same_but_for_ones, widen


class Selection:
    """The decisions that count.

    Args:
        mask: True where a decision counts. `None` means everywhere, and costs nothing.
        shape: The shape of the decisions.
        sequences: Whether the last dimension runs along a sequence. If not, each decision is a sequence.

    Examples:
        >>> Selection(torch.tensor([True, False]), torch.Size([2])).sum(torch.tensor([2.0, torch.nan]))
        tensor(2.)
    """

    def __init__(self, mask: Tensor | None, shape: torch.Size, sequences: bool = False) -> None:
        self.mask = mask if mask is None or mask.shape == shape else mask.expand(shape)
        self.shape = shape
        self.sequences = sequences
        self._count: Tensor | None = None

    def only(self, keep: Tensor | None) -> "Selection":
        """The decisions of this selection where `keep` is true."""
        if keep is None:
            return self
        return Selection(keep if self.mask is None else self.mask & keep, self.shape, self.sequences)

    def dense(self, device: torch.device) -> Tensor:
        """The mask as a tensor, also when everything counts."""
        return torch.ones(self.shape, dtype=torch.bool, device=device) if self.mask is None else self.mask

    def blank(self, x: Tensor) -> Tensor:
        """`x` with 0 outside the selection. Unlike a product, this stops NaN, forwards and backwards."""
        if self.mask is None:
            return x if x.shape == self.shape or x.ndim > len(self.shape) else x.expand(self.shape)
        return torch.where(align(self.mask, x), x, x.new_zeros(()))

    def per_decision(self, x: Tensor) -> Tensor:
        """`x` summed over its features, and blanked."""
        if x.ndim > len(self.shape):
            x = x.sum(tuple(range(len(self.shape), x.ndim)))
        return x if self.mask is None else self.blank(x)

    def guard(self, parameter: Tensor) -> Tensor:
        """A distribution's parameter, widened, and without gradient outside the selection.

        The distribution may well make NaN there, and 0 · NaN is NaN.
        """
        parameter = widen(parameter) if parameter.is_floating_point() else parameter
        if self.mask is None or not parameter.requires_grad:
            return parameter
        per_decision = parameter.shape[: len(self.shape)] == self.shape
        used = align(self.mask if per_decision else self.mask.any(-1), parameter)
        return torch.where(used, parameter, parameter.detach())

    def count(self) -> Tensor | int:
        if self.mask is None:
            return self.shape.numel()
        if self._count is None:
            self._count = self.mask.sum()
        return self._count

    def sum(self, x: Tensor) -> Tensor:
        return self.blank(x).sum()

    def lengths(self) -> Tensor | int:
        """How many decisions each sequence has, shaped to broadcast against the decisions."""
        if self.mask is None:
            return self.shape[-1] if self.sequences else 1
        return self.mask.sum(-1, keepdim=True) if self.sequences else self.mask.long()

    def of_sequences(self) -> "Selection":
        """The sequences that have a decision in this selection."""
        if not self.sequences:
            return self
        mask = None if self.mask is None else self.mask.any(-1, keepdim=True)
        return Selection(mask, torch.Size((*self.shape[:-1], 1)))

    def sequence_sum(self, x: Tensor) -> Tensor:
        return self.blank(x).sum(-1, keepdim=True) if self.sequences else self.blank(x)

    def latest(self, device: torch.device) -> Tensor:
        """At each position, the column of its sequence's last decision so far, or -1 before the first."""
        columns = torch.arange(self.shape[-1], device=device)
        return torch.where(self.dense(device), columns, -1).cummax(-1).values

    def is_repeated(self, x: Tensor) -> Tensor | None:
        """Where `x` is an entry per sample that packing has repeated. `None` if no row is packed."""
        return None

    def sequence_mean(self, x: Tensor) -> Tensor:
        """The mean of `x` over each sequence, shaped to broadcast against the decisions."""
        return self.sequence_sum(x) / at_least_one(self.lengths())


def at_least_one(count: Tensor | int) -> Tensor | int:
    """A denominator that makes the mean of nothing 0."""
    return count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1)


class PackedSelection(Selection):
    """A selection in rows that hold several sequences.

    A value per sequence is repeated along the sequence, and its first selected token stands for it. Every
    shape is thus fixed, and no device has to wait.

    Attributes:
        index: `[B, T]`, the number of each token's sequence within its row.
    """

    def __init__(self, mask: Tensor | None, index: Tensor) -> None:
        super().__init__(mask, index.shape, True)
        self.index = index

    @classmethod
    def of(cls, key: Key, positions: Tensor, attended: Selection) -> "PackedSelection":
        """Select all tokens. A position of 0 on padding begins no sequence: many collators write one."""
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
        return Selection(torch.arange(self.shape[1], device=self.index.device) == self._first(), self.shape)

    def sequence_sum(self, x: Tensor) -> Tensor:
        x = self.blank(x.long() if x.dtype is torch.bool else x)
        return torch.zeros_like(x).scatter_add(1, self.index, x).gather(1, self.index)

    def latest(self, device: torch.device) -> Tensor:
        column = super().latest(device)
        return torch.where(self.index.gather(1, column.clamp_min(0)) == self.index, column, -1)

    def is_repeated(self, x: Tensor) -> Tensor:
        """Where `x` is the same at all selected tokens of the sequence, as an entry per sample is."""
        return self.sequence_sum(x != x.gather(1, self._first().clamp_max(self.shape[1] - 1))) == 0

    def _first(self) -> Tensor:
        """The column of each sequence's first selected token, or one past the last column."""
        beyond = torch.full_like(self.index, self.shape[1])
        columns = torch.arange(self.shape[1], device=self.index.device)
        selected = torch.where(self.dense(columns.device), columns, beyond)
        return beyond.scatter_reduce(1, self.index, selected, "amin").gather(1, self.index)
