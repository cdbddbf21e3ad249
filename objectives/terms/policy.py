"""The policy-gradient term."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from objectives._utils.checks import Scalar, check_number, check_part, wrong_type
from objectives._utils.keys import Key, as_key
from objectives.batch.layout import Layout
from objectives.batch.metrics import EffectiveSampleSize, Mean, Metric
from objectives.functional.protocol import PolicyInputs, Surrogate
from objectives.scoring.decisions import Decisions
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput

Weights = Callable[[Decisions], Tensor]


class PolicyTerm(NamedTerm):
    """Minus a surrogate's gain. Reports `clip_fraction`, `kl_approx`, `ESS` and the surrogate's own.

    Args:
        surrogate: `Clip`, `CISPO`, `GMPO`, `SAPO`, `DPPO`, `VESPO`, `Reinforce`, or your own function from
            `PolicyInputs` to `Surrogate`.
        ratio: `"action"` is each decision's own. `"sequence"` is the geometric mean over its sequence
            (GSPO). With `"on_policy"` the detached live log-prob stands for the old one, in every term.
        correction: A `Correction`, any function from `Decisions` to weights, or a list of them. The gain is
            multiplied by each, as a constant. One that reads entries of your own lists them in `reads`.
        advantage: The key in place of the layout's, such as that of a cost.
        coef: The coefficient.
        name: In place of `"objective"`. The metrics are then `<name>_clip_fraction` and so on.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(log_prob=[1.0], old_log_prob=[0.0], advantage=[2.0], batch_size=[1])
        >>> o.Objective(None, terms=[o.PolicyTerm(o.Clip(0.2))])(batch)["loss_objective"]
        tensor(-2.4000)
    """

    name = "objective"
    _metrics = ("clip_fraction", "kl_approx", "ESS")
    _choices: ClassVar = {"ratio": ("action", "sequence", "on_policy")}

    def __init__(
        self,
        surrogate: Callable[[PolicyInputs], Surrogate],
        *,
        ratio: str = "action",
        correction: Weights | Sequence[Weights] | None = None,
        advantage: Key | None = None,
        coef: Scalar = 1.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        check_part("surrogate", surrogate, "a surrogate such as Clip(0.2)")
        check_number("The policy coefficient", coef, low=-torch.inf)
        self.surrogate, self.ratio, self.correction, self.coef = surrogate, ratio, correction, coef
        self.advantage = None if advantage is None else as_key("advantage", advantage)
        for weights in self.corrections:
            check_part("correction", weights, "a Correction(...), or a function from Decisions to weights")

    @property
    def on_policy(self) -> bool:
        return self.ratio == "on_policy"

    @property
    def corrections(self) -> list[Any]:
        """`correction` as a list."""
        given = self.correction
        return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]

    def reads(self, layout: Layout) -> list[Key]:
        keys = [self.advantage or layout.advantage]
        for weights in self.corrections:
            keys += weights.reads(layout) if hasattr(weights, "reads") else [layout.generation_log_prob]
        return keys

    def forward(self, step: Decisions) -> TermOutput:
        advantage, compared = step.read(self.advantage or step.layout.advantage), step.has_ratio
        inputs = self._inputs(step, advantage) if compared else _Uncompared(step, advantage)
        out = self.surrogate(inputs)
        if not isinstance(out, Surrogate):
            raise wrong_type("The surrogate's result", out, "a Surrogate(gain)")
        gain = out.gain
        for weights in self.corrections:
            gain = gain * _checked(weights(step), advantage.shape)
        if compared:
            metrics = _drift(inputs.log_ratio, inputs.ratio, out)
        elif step.has_old_log_prob:
            metrics = _drift(step.measured_log_ratio(), step.measured_log_ratio().exp(), out)
        else:
            metrics = out.metrics
        return TermOutput(gain, self._labelled(metrics), -self.coef)

    def extra_repr(self) -> str:
        return f"{self.surrogate}, ratio={self.ratio!r}, correction={self.correction}"

    def _metric_names(self) -> tuple[str, ...]:
        return (*self._metrics, *getattr(self.surrogate, "reports", ()))

    def _inputs(self, step: Decisions, advantage: Tensor) -> PolicyInputs:
        joined = self.ratio == "sequence"
        log_ratio = step.sequence_mean(step.log_ratio) if joined else step.log_ratio
        ratio = log_ratio.exp() if joined else step.ratio
        return PolicyInputs(
            step.log_prob,
            log_ratio,
            ratio,
            advantage,
            step.sequence_mean,
            step.old_log_prob,
            step.sequence_sum,
        )


class _Uncompared(PolicyInputs):
    """The inputs where there is no usable ratio. Only asking for the ratio is an error."""

    def __init__(self, step: Decisions, advantage: Tensor) -> None:
        self._step, self.log_prob, self.advantage = step, step.log_prob, advantage
        self.sequence_mean, self.sequence_sum = step.sequence_mean, step.sequence_sum

    @property
    def old_log_prob(self) -> Tensor:  # type: ignore[override]
        return self._step.old_log_prob  # raises the error

    log_ratio = ratio = old_log_prob  # type: ignore[assignment]


def _checked(weights: Any, shape: torch.Size) -> Tensor:
    if not isinstance(weights, Tensor) or weights.shape not in (shape, (*shape[:-1], 1), ()):
        found = (
            f"shape {list(weights.shape)}" if isinstance(weights, Tensor) else f"a {type(weights).__name__}"
        )
        raise ValueError(
            f"The correction gave {found}, but must give one weight per decision, {list(shape)}."
        )
    return weights.detach()


def _drift(log_ratio: Tensor, ratio: Tensor, out: Surrogate) -> dict[str, Metric]:
    metrics = {
        "clip_fraction": Mean(torch.zeros_like(ratio) if out.clipped is None else out.clipped),
        "kl_approx": Mean(-log_ratio),
        "ESS": EffectiveSampleSize(ratio),
    }
    for name in out.metrics:
        if name in metrics:
            raise ValueError(f'The surrogate\'s metric name "{name}" is taken. Choose another.')
    return metrics | out.metrics
