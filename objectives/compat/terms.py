"""Our terms, with the extra metrics and the random estimates that TorchRL's losses have."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tensordict.nn import CompositeDistribution
from torch import Tensor
from torchrl.modules import TanhNormal
from torchrl.modules.distributions.utils import has_analytic_kl, sample_and_log_prob

from objectives._utils.checks import Scalar
from objectives._utils.keys import Key, path, with_suffix
from objectives._utils.numerics import add_up
from objectives.batch.metrics import Max, Mean
from objectives.functional.kl import KL
from objectives.scoring.decisions import Decisions
from objectives.scoring.heads import TanhNormalHead
from objectives.scoring.scores import ScoredHead
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, TermOutput, ValueTerm

HEAD_ENTROPY = "composite_entropy/"


class Policy(PolicyTerm):
    def forward(self, step: Decisions) -> TermOutput:
        out = super().forward(step)
        out.metrics.update(max_ratio=Max(step.ratio), mean_ratio=Mean(step.ratio))
        return out


class Value(ValueTerm):
    def forward(self, step: Decisions) -> TermOutput:
        out = super().forward(step)
        if self.clip is not None:
            moved = (step.value(self.critic) - step.read(step.layout.state_value)).abs()
            out.metrics["value_clip_fraction"] = Mean(moved > self.clip)
        return out


class Entropy(EntropyTerm):
    """Draws the same random numbers as TorchRL, so that a seeded script goes on as it did."""

    def __init__(self, coef: Scalar | Mapping[Key, Scalar], samples: int) -> None:
        super().__init__(coef)
        self.samples = samples

    def forward(self, step: Decisions) -> TermOutput:
        heads = {scored.key: scored.per_decision(self._of(scored)) for scored in step.scores.heads}
        out = super().forward(SimpleNamespace(entropies=lambda: heads))  # type: ignore[arg-type]
        for key, entropy in heads.items():
            out.metrics[HEAD_ENTROPY + "/".join(path(with_suffix(key, "_entropy")))] = Mean(entropy)
        return out

    def _of(self, scored: ScoredHead) -> Tensor:
        head = scored.head
        if isinstance(head, TanhNormalHead):
            bounds = {"low": head.centre - head.radius, "high": head.centre + head.radius}
            distribution = TanhNormal(head.loc, head.scale, **bounds)
        elif (exact := head.entropy()) is not None:
            return exact
        else:
            distribution = head.distribution
        _, log_prob = sample_and_log_prob(
            distribution, (self.samples,), reparameterize=distribution.has_rsample
        )
        return -log_prob.mean(0)


class Penalty(KLTerm):
    """Samples the KL where TorchRL does, from the same random numbers.

    With padding, whose stored parameters cannot be sampled from, or autoregressive heads, it is exact.
    """

    def __init__(self, beta: Tensor, actor: Any, samples: int) -> None:
        super().__init__(KL(beta, estimator="exact"), against="old")
        self.distribution = actor.build_dist_from_params
        self.samples = 0 if getattr(actor, "return_composite", False) else samples

    def _divergence(self, step: Decisions) -> Tensor:
        exact, scores = super()._divergence(step), step.scores
        if scores.space.valid.mask is not None or not self.samples:
            return exact
        old, live = self.distribution(scores.space.view.batch), self.distribution(scores.space.tensordict())
        if has_analytic_kl(old, live):
            return exact
        gaps = []
        for scored in scores.heads:
            then, now = (d[scored.key] if isinstance(d, CompositeDistribution) else d for d in (old, live))
            action, log_prob = sample_and_log_prob(then, (self.samples,))
            gaps.append(scored.per_decision((log_prob - now.log_prob(action)).mean(0)))
        return add_up(gaps)
