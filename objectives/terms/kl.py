"""The KL penalty as a term of the loss."""

from torch import Tensor, nn

from objectives._utils.checks import check_choice, check_type
from objectives._utils.keys import Key
from objectives.batch.layout import Layout
from objectives.batch.metrics import Mean, Setting
from objectives.functional.kl import KL
from objectives.scoring.decisions import Decisions
from objectives.terms.protocol import TermOutput


class KLTerm(nn.Module):
    """`kl.coef` times a KL. Reports `kl`, unscaled, and `kl_coef`.

    Args:
        kl: The estimator, clamps and coefficient.
        against: `"reference"` is KL(live ‖ ref), from `ref_log_prob`. `"old"` is KL(old ‖ live).
        weighted: Puts the live policy first and multiplies by each decision's live ratio. Only this gives
            k1 and k3 the gradient of KL(live ‖ ref); plain k3 has that of KL(ref ‖ live), and plain k1 none.
        name: Stands for `kl` in the output keys, so that a loss can hold two penalties.
    """

    def __init__(
        self, kl: KL, *, against: str = "reference", weighted: bool = False, name: str = "kl"
    ) -> None:
        super().__init__()
        check_type("kl", kl, KL, "a KL(coef)")
        check_choice("against", against, ("reference", "old"))
        if kl.estimator == "exact" and (against != "old" or weighted):
            raise ValueError(
                f'estimator="exact" needs against="old" and weighted=False, got against="{against}" and '
                f'weighted={weighted}. Only the old distributions are stored; otherwise use "k3".'
            )
        self.kl = kl
        self.against = against
        self.weighted = weighted
        self.name = name
        self.reports = (name, f"{name}_coef")
        self._reads_parameters = self._tells_heads_apart = kl.estimator == "exact"

    def reads(self, layout: Layout) -> list[Key]:
        return [layout.ref_log_prob] if self.against == "reference" else []

    def forward(self, step: Decisions) -> TermOutput:
        divergence = self._divergence(step)
        metrics = {self.reports[0]: Mean(divergence), self.reports[1]: Setting(self.kl.coef)}
        return TermOutput(divergence, metrics, self.kl.coef)

    def _divergence(self, step: Decisions) -> Tensor:
        if self.kl.estimator == "exact":
            return step.exact_kl()
        if self.against == "old" and not self.weighted:
            return self.kl(step.old_log_prob, step.log_prob)
        other = step.old_log_prob if self.against == "old" else step.read_log_prob(step.layout.ref_log_prob)
        divergence = self.kl(step.log_prob, other)
        return step.ratio * divergence if self.weighted else divergence
