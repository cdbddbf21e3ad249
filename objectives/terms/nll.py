"""The likelihood of the stored actions, as in supervised training."""

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key, as_key
from objectives.batch.layout import Keys, Layout, as_list
from objectives.batch.metrics import Mean
from objectives.scoring.decisions import Decisions
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput


class NLLTerm(NamedTerm):
    """Minus the log-prob of the stored action. Reports `nll`, its mean over the decisions that count.

    Args:
        coef: The coefficient.
        action: Another stored action, such as a teacher's. For several heads, a key under which each has its
            name, or a list in the order of the heads.
        where: An entry per sample or per decision. The term is 0 unless that is above 0. The other
            decisions stay in the denominator, so that splits change nothing.
        name: In place of `"nll"`. The metric is then `<name>_nll`.

    Examples:
        >>> from objectives import grpo
        >>> loss = grpo(None)
        >>> loss.terms["nll"] = NLLTerm(0.1, where=("next", "reward"))  # imitate the right answers too
    """

    name = "nll"
    _metrics = ("nll",)

    def __init__(
        self, coef: Scalar = 1.0, *, action: Keys | None = None, where: Key | None = None, name: str = "nll"
    ) -> None:
        super().__init__(name)
        check_number("The likelihood coefficient", coef)
        self.coef = coef
        if isinstance(action, list):
            self.action: Keys | None = [as_key("action", key) for key in action]
        else:
            self.action = None if action is None else as_key("action", action)
        self.where = None if where is None else as_key("where", where)

    def reads(self, layout: Layout) -> list[Key]:
        return [*as_list(self.action), *as_list(self.where)]

    def forward(self, step: Decisions) -> TermOutput:
        weight = counted = None
        if self.where is not None:
            weight = step.read(self.where).clamp(0, 1).ceil()  # a comparison would hide a NaN
            counted = step.valid.only(weight != 0)
        nll = -(step.log_prob if self.action is None else step.log_prob_of(self.action, counted))
        if counted is not None and weight is not None:
            nll = counted.blank(nll * weight)
        return TermOutput(nll, self._labelled({"nll": Mean(nll, counted)}), self.coef)
