"""Reduces a term's numbers, one for each decision, to a scalar."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from objectives._utils.checks import check_bound, check_choice
from objectives._utils.numerics import widen
from objectives.batch.selection import Selection, at_least_one


@dataclass(frozen=True)
class Totals:
    """The denominators of a whole batch, as `Objective.count` gives them.

    Attributes:
        decisions: How many decisions are trained on.
        sequences: How many sequences have such a decision.
        world_size: How many ranks will average their gradients.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> o.grpo(None).count(TensorDict(token_mask=[[1, 1], [0, 0]], batch_size=[2]))
        Totals(decisions=tensor(2), sequences=tensor(1), world_size=1)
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
    """Reduces each term of a call by a dot product with the decisions' shares of the loss."""

    def __init__(
        self,
        reduction: str,
        length: float | None,
        valid: Selection,
        weight: Tensor | None,
        totals: Totals | None,
    ) -> None:
        per_decision = reduction == "mean"
        if totals is None:
            count, ranks = (valid if per_decision else valid.of_sequences()).count(), 1
        else:
            count, ranks = totals.decisions if per_decision else totals.sequences, totals.world_size
        self.count = at_least_one(count * valid.lengths() if reduction == "sequence_mean" else count)
        self.scale = ranks / (length or 1)
        self.valid = valid
        self.weight = None if weight is None else valid.blank(weight)

    def __call__(self, name: str, out: Any) -> Tensor:
        values = getattr(out, "loss", None)
        if not isinstance(values, Tensor) or values.shape != self.valid.shape:
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(out).__name__}"
            raise ValueError(
                f'The term "{name}" gave {found}, but must give TermOutput(loss) with one number per '
                f"decision, {list(self.valid.shape)}. Terms never reduce."
            )
        values, coef = widen(values), out.coef
        if isinstance(coef, Tensor) or isinstance(self.count, Tensor):
            shares = values.new_full(values.shape, self.scale) * coef / self.count
        else:
            shares = values.new_full(values.shape, self.scale * coef / self.count)
        if self.weight is not None:
            shares = (shares * self.weight).to(values.dtype)
        values = self.valid.blank(values)
        return values.dot(shares) if values.ndim == 1 else values.flatten().dot(shares.flatten())
