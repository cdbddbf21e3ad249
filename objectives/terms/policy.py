"""The policy-gradient term."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from objectives._utils.checks import check_choice, check_part, check_type
from objectives._utils.keys import Key
from objectives.batch.layout import Layout
from objectives.batch.metrics import EffectiveSampleSize, Mean, Metric
from objectives.functional.surrogates import PolicyInputs, Reinforce, Surrogate
from objectives.scoring.decisions import Decisions
from objectives.terms.correction import Correction
from objectives.terms.protocol import TermOutput


class PolicyTerm(nn.Module):
    """Minus a surrogate's gain. Reports `clip_fraction`, `kl_approx` and `ESS`.

    Args:
        surrogate: `Clip`, `CISPO`, `GMPO`, `SAPO`, `Reinforce`, or your own function from `PolicyInputs`
            to `Surrogate`.
        ratio: `"action"` is each decision's own. `"sequence"` is the geometric mean over its sequence
            (GSPO). With `"on_policy"` the detached live log-prob stands for the old one, in every term.
        correction: Weights for the gap between sampler and trainer.
    """

    name = "objective"
    reports = ("clip_fraction", "kl_approx", "ESS")

    def __init__(
        self,
        surrogate: Callable[[PolicyInputs], Surrogate],
        *,
        ratio: str = "action",
        correction: Correction | None = None,
    ) -> None:
        super().__init__()
        check_part("surrogate", surrogate, "a surrogate such as Clip(0.2)")
        check_choice("ratio", ratio, ("action", "sequence", "on_policy"))
        if correction is not None:
            check_type("correction", correction, Correction, "a Correction(...)")
        self.surrogate = surrogate
        self.ratio = ratio
        self.correction = correction

    @property
    def on_policy(self) -> bool:
        return self.ratio == "on_policy"

    def reads(self, layout: Layout) -> list[Key]:
        return [layout.advantage, *([] if self.correction is None else [layout.generation_log_prob])]

    def forward(self, step: Decisions) -> TermOutput:
        advantage = step.read(step.layout.advantage)
        compared = not isinstance(self.surrogate, Reinforce) or step._has_old_log_prob()
        if not compared:
            log_ratio = torch.zeros_like(step.log_prob)
            ratio = log_ratio.exp()
        elif self.ratio == "sequence":
            log_ratio = step.sequence_mean(step.log_ratio)
            ratio = log_ratio.exp()
        else:
            log_ratio, ratio = step.log_ratio, step.ratio
        out = self.surrogate(PolicyInputs(step.log_prob, log_ratio, ratio, advantage, step.sequence_mean))
        check_type("The surrogate's result", out, Surrogate, "a Surrogate(gain)")
        gain = out.gain if self.correction is None else out.gain * self.correction(step)
        return TermOutput(gain, _drift(log_ratio, ratio, out.clipped) if compared else {}, coef=-1.0)

    def extra_repr(self) -> str:
        return f"{self.surrogate}, ratio={self.ratio!r}, correction={self.correction}"


def _drift(log_ratio: Tensor, ratio: Tensor, clipped: Tensor | None) -> dict[str, Metric]:
    return {
        "clip_fraction": Mean(torch.zeros_like(ratio) if clipped is None else clipped),
        "kl_approx": Mean(-log_ratio),
        "ESS": EffectiveSampleSize(ratio),
    }
