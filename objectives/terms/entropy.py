"""The entropy bonus."""

from collections.abc import Mapping

from torch import Tensor, nn

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key, as_key, show, show_all
from objectives._utils.numerics import add_up
from objectives.batch.layout import Layout
from objectives.batch.metrics import Mean
from objectives.scoring.decisions import Decisions
from objectives.terms.protocol import TermOutput


class EntropyTerm(nn.Module):
    """Minus the entropy, summed over heads. Reports `entropy`.

    A head without a closed form is estimated, with a correct gradient and without random draws: a
    `TanhNormal` on a fixed grid, any other from its stored action.

    Args:
        coef: One coefficient, or one for each head by its action key.
    """

    name = "entropy"
    reports = ("entropy",)

    def __init__(self, coef: Scalar | Mapping[Key, Scalar]) -> None:
        super().__init__()
        if isinstance(coef, Mapping):
            coef = {as_key("A head of the entropy coefficient", head): value for head, value in coef.items()}
            for head, value in coef.items():
                check_number(f"The entropy coefficient of {show(head)}", value)
        else:
            check_number("The entropy coefficient", coef)
        self.coef = coef
        self._tells_heads_apart = isinstance(coef, Mapping)

    def reads(self, layout: Layout) -> list[Key]:
        return [layout.entropy]

    def forward(self, step: Decisions) -> TermOutput:
        if isinstance(self.coef, Mapping):
            return self._of_heads(step.entropies())
        return _bonus(step.entropy(), self.coef)  # the sum costs less than each head's own

    def _of_heads(self, heads: dict[Key, Tensor]) -> TermOutput:
        entropy = add_up(list(heads.values()))
        if not isinstance(self.coef, Mapping):
            return _bonus(entropy, self.coef)
        if set(self.coef) != set(heads):
            raise ValueError(
                f"The entropy coefficients are for {show_all(self.coef)}, but the heads are "
                f"{show_all(heads)}. Give one for each action key; 0 turns a head off."
            )
        weighted = add_up([self.coef[key] * heads[key] for key in heads])
        return TermOutput(weighted, {"entropy": Mean(entropy)}, -1.0)


def _bonus(entropy: Tensor, coef: Scalar) -> TermOutput:
    return TermOutput(entropy, {"entropy": Mean(entropy)}, -coef)
