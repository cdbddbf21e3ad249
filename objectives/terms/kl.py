"""The KL penalty as a term of the loss."""

from typing import Any, ClassVar

from torch import Tensor

from objectives._utils.checks import check_type
from objectives._utils.keys import Key
from objectives.batch.layout import Layout
from objectives.batch.metrics import Mean, Setting
from objectives.functional.kl import KL
from objectives.scoring.decisions import Decisions
from objectives.scoring.reference import parameters_key
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput


class KLTerm(NamedTerm):
    """`kl.coef` times a KL. Reports `kl`, unscaled, and `kl_coef`.

    Args:
        kl: The estimator, clamps and coefficient.
        against: `"reference"` is KL(live ‖ ref), from what `Rescore(frozen, into="ref_log_prob")` stored.
            `"old"` is KL(old ‖ live).
        weighted: Puts the live policy first and multiplies by each decision's live ratio. Only this gives
            k1 and k3 the gradient of KL(live ‖ ref); plain k3 has that of KL(ref ‖ live), and plain k1 none.
        name: Stands for `kl` in the output keys, so that a loss can hold two penalties.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(log_prob=[-1.0], ref_log_prob=[-3.0], batch_size=[1])
        >>> out = o.Objective(None, terms=[o.KLTerm(o.KL(0.1, estimator="k2"))])(batch)
        >>> out["kl"], out["loss_kl"]
        (tensor(2.), tensor(0.2000))
    """

    name = "kl"
    _metrics = ("kl", "kl_coef")
    _choices: ClassVar[dict[str, tuple[str, ...]]] = {"against": ("reference", "old")}

    def __init__(
        self, kl: KL, *, against: str = "reference", weighted: bool = False, name: str = "kl"
    ) -> None:
        super().__init__(name)
        check_type("kl", kl, KL, "a KL(coef)")
        self.kl = kl
        self.against = against
        self.weighted = weighted
        self._check_exact()

    @property
    def reads_distributions(self) -> bool:
        return self.kl.estimator == "exact" and self.against == "old"

    @property
    def coef(self) -> Tensor:
        """The coefficient of `kl`, to read or assign."""
        return self.kl.coef

    @coef.setter
    def coef(self, value: Any) -> None:
        self.kl.coef = value

    def reads(self, layout: Layout) -> list[Key]:
        exact = self.kl.estimator == "exact"
        if self.against == "old":
            return [layout.old_kl] if exact else []
        return [layout.ref_log_prob, *([parameters_key(layout.ref_log_prob), layout.ref_kl] if exact else [])]

    def forward(self, step: Decisions) -> TermOutput:
        divergence = self.estimate(step)
        metrics = self._labelled({"kl": Mean(divergence), "kl_coef": Setting(self.kl.coef)})
        return TermOutput(divergence, metrics, self.kl.coef)

    def _label(self, metric: str) -> str:
        return self.name + metric.removeprefix("kl")

    def _check_exact(self) -> None:
        if self.kl.estimator == "exact" and self.weighted:
            raise ValueError('estimator="exact" has the right gradient as it is. Leave weighted=False.')

    def estimate(self, step: Decisions) -> Tensor:
        """The KL at each decision, without the coefficient."""
        self._check_exact()
        if self.kl.estimator == "exact":
            return step.exact_kl() if self.against == "old" else step.reference_kl()
        if self.against == "old" and not self.weighted:
            return self.kl(step.old_log_prob, step.log_prob)
        other = step.old_log_prob if self.against == "old" else step.read_log_prob(step.layout.ref_log_prob)
        divergence = self.kl(step.log_prob, other)
        return step.ratio * divergence if self.weighted else divergence
