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


class Reducer:
    """Reduces every term of one call alike."""

    def __init__(
        self,
        reduction: str,
        length: float | None,
        valid: Selection,
        weight: Tensor | None,
        totals: Totals | None,
    ) -> None:
        self.valid = valid
        self.weight = None if weight is None else valid.blank(weight)
        self.lengths = at_least_one(valid.lengths()) if reduction == "sequence_mean" else None
        self.plain_mean = totals is None and reduction == "mean"
        if totals is not None:
            count: Tensor | int = totals.decisions if reduction == "mean" else totals.sequences
        else:
            count = valid.count() if reduction == "mean" else valid.of_sequences().count()
        self.count = count
        self.factor = (1 if totals is None else totals.world_size) / (1 if length is None else length)

    def __call__(self, values: Tensor) -> Tensor:
        if self.weight is not None:
            values = values * self.weight
        if self.lengths is not None:
            values = values / self.lengths
        if self.plain_mean:
            return self.valid.mean(values)
        return self.valid.sum(values) / at_least_one(self.count) * self.factor
