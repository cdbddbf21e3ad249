"""The one reduction from numbers per decision to a scalar."""

from dataclasses import dataclass

from torch import Tensor

from objectives._checks import check_bound, check_choice
from objectives.selection import Selection, at_least_one


@dataclass(frozen=True)
class Totals:
    """The denominators of a whole batch, as `Objective.count` gives them.

    Attributes:
        decisions: How many decisions are trained on.
        sequences: How many sequences have such a decision.
        world_size: How many ranks will average their gradients.
    """

    decisions: Tensor
    sequences: Tensor
    world_size: int = 1


def check_reduction(reduction: str, length: float | None) -> None:
    check_choice("reduction", reduction, ("mean", "sequence_mean", "sequence_sum"))
    check_bound("length", length, above=0)
    if length is not None and reduction != "sequence_sum":
        raise ValueError(f'length={length} only applies to reduction="sequence_sum", not to "{reduction}".')


@dataclass
class Reducer:
    """Reduces every term of one call alike: to its dot product with each decision's share of the loss."""

    reduction: str
    length: float | None
    valid: Selection
    weight: Tensor | None
    totals: Totals | None
    _shares: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if self._shares is None or self._shares.dtype is not values.dtype:
            self._shares = _flat(self._shares_like(values))
        return _flat(self.valid.blank(values)).dot(self._shares)

    def _shares_like(self, values: Tensor) -> Tensor:
        valid, totals, per_decision = self.valid, self.totals, self.reduction == "mean"
        if totals is None:
            count, scale = (valid if per_decision else valid.of_sequences()).count(), 1
        else:
            count, scale = totals.decisions if per_decision else totals.sequences, totals.world_size
        if self.reduction == "sequence_mean":
            count = count * valid.lengths()
        share, count = scale / (self.length or 1), at_least_one(count)
        shares = (
            values.new_full(values.shape, share) / count
            if isinstance(count, Tensor)
            else values.new_full(values.shape, share / count)
        )
        return shares if self.weight is None else (shares * valid.blank(self.weight)).to(values.dtype)


def _flat(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else x.reshape(-1)
