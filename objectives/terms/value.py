"""The critic's term."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from objectives._utils.checks import Scalar, check_bound, check_choice, check_number
from objectives._utils.keys import Key
from objectives._utils.numerics import within
from objectives.batch.layout import Layout
from objectives.batch.metrics import ExplainedVariance
from objectives.scoring.decisions import Decisions
from objectives.scoring.modules import check_module, keys_in
from objectives.terms.protocol import TermOutput

_DISTANCES: dict[str, Callable[[Tensor], Tensor]] = {
    "l2": lambda error: error * error,
    "l1": torch.abs,
    "smooth_l1": lambda error: smooth_l1_loss(error, torch.zeros_like(error), reduction="none"),
}


class ValueTerm(nn.Module):
    """The distance from the critic's value to `value_target`. Reports `explained_variance`.

    Args:
        critic: A TensorDict module that writes `state_value`.
        coef: The coefficient.
        loss: `"l2"` is the plain squared error, without a half; `"l1"`; `"smooth_l1"`.
        clip: Takes the larger of two distances: the value's, and that of the value held within `clip` of
            the stored `state_value`.
    """

    name = "critic"
    reports = ("explained_variance",)

    def __init__(
        self, critic: nn.Module, *, coef: Scalar = 0.5, loss: str = "l2", clip: Scalar | None = None
    ) -> None:
        super().__init__()
        check_module("critic", critic)
        check_number("The value coefficient", coef)
        check_choice("loss", loss, _DISTANCES)
        check_bound("The value clip", clip)
        self.critic = critic
        self.coef = coef
        self.loss = loss
        self.clip = clip

    def reads(self, layout: Layout) -> list[Key]:
        return [
            *keys_in(self.critic),
            layout.value_target,
            *([] if self.clip is None else [layout.state_value]),
        ]

    def forward(self, step: Decisions) -> TermOutput:
        distance = _DISTANCES[self.loss]
        target = step.read(step.layout.value_target)
        value = step.value(self.critic)
        error = value - target
        loss = distance(error)
        if self.clip is not None:
            old = step.read(step.layout.state_value)
            loss = torch.maximum(loss, distance(old + within(value - old, self.clip) - target))
        return TermOutput(loss, {"explained_variance": ExplainedVariance(error, target=target)}, self.coef)
