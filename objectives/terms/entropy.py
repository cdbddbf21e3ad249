"""The entropy bonus."""

from collections.abc import Mapping

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key, as_key, show, show_all
from objectives._utils.numerics import add_up
from objectives.batch.layout import Layout
from objectives.batch.metrics import Mean
from objectives.scoring.decisions import Decisions
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput


class EntropyTerm(NamedTerm):
    """Minus the entropy, summed over heads. Reports `entropy`.

    A head without a closed form is estimated, with a correct gradient and without random draws: a
    `TanhNormal` on a fixed grid, any other from its stored action.

    Args:
        coef: One coefficient, or one for each head by its action key.
        name: In place of `"entropy"`. The metric is then `<name>_entropy`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(log_prob=[0.0], entropy=[2.0], batch_size=[1])
        >>> o.Objective(None, terms=[o.EntropyTerm(0.1)])(batch)["loss_entropy"]
        tensor(-0.2000)
    """

    name = "entropy"
    _metrics = ("entropy",)

    def __init__(self, coef: Scalar | Mapping[Key, Scalar], *, name: str | None = None) -> None:
        super().__init__(name)
        if isinstance(coef, Mapping):
            coef = {as_key("A head of the entropy coefficient", head): value for head, value in coef.items()}
            for head, value in coef.items():
                check_number(f"The entropy coefficient of {show(head)}", value)
        else:
            check_number("The entropy coefficient", coef)
        self.coef = coef

    def reads(self, layout: Layout) -> list[Key]:
        return [layout.entropy]

    def forward(self, step: Decisions) -> TermOutput:
        heads = step.entropies()
        entropy = add_up(list(heads.values()))
        metrics = self._labelled({"entropy": Mean(entropy)})
        if not isinstance(self.coef, Mapping):
            return TermOutput(entropy, metrics, -self.coef)
        if set(self.coef) != set(heads):
            raise ValueError(
                f"The entropy coefficients are for {show_all(self.coef)}, but the heads are "
                f"{show_all(heads)}. Give one for each action key; 0 turns a head off."
            )
        return TermOutput(add_up([self.coef[key] * heads[key] for key in heads]), metrics, -1.0)
