"""The critic's term."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from objectives._utils.checks import Scalar, check_bound, check_number
from objectives._utils.keys import Key, as_key, join, path
from objectives._utils.numerics import bound, within
from objectives.batch.layout import Layout
from objectives.batch.metrics import ExplainedVariance
from objectives.batch.value_units import check_units, unit_keys
from objectives.functional.value_norm import ValueNorm, check_value_norm
from objectives.scoring.decisions import Decisions
from objectives.scoring.modules import check_module, keys_in
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput

_DISTANCES: dict[str, Callable[[Tensor], Tensor]] = {
    "l2": lambda error: error * error,
    "l1": torch.abs,
    "smooth_l1": lambda error: smooth_l1_loss(error, torch.zeros_like(error), reduction="none"),
}


class ValueTerm(NamedTerm):
    """The distance from the critic's value to `value_target`. Reports `explained_variance`.

    Args:
        critic: A TensorDict module that writes `state_value`. With `None` the actor writes that entry, or
            else the batch holds it with its graph.
        coef: The coefficient.
        loss: `"l2"` is the plain squared error, without a half; `"l1"`; `"smooth_l1"`.
        clip: Takes the larger of two distances: the value's, and that of the value held within `clip` of
            the stored `state_value`. Without a critic, the stored one is `old_state_value`.
        max_loss: Caps the distance, as RLlib's `vf_clip_param` does. Beyond it there is no gradient.
        value: The key in place of the layout's `state_value`, for a second critic.
        target: The key in place of its `value_target`.
        value_norm: Standardises the target, so that the critic's output and `clip` are in standard units.
        name: In place of `"critic"`. The metric is then `<name>_explained_variance`.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> from torchrl.modules import ValueOperator
        >>> critic = ValueOperator(torch.nn.Identity(), in_keys=["guess"])
        >>> batch = TensorDict(guess=[1.0], value_target=[3.0], batch_size=[1])
        >>> o.Objective(None, terms=[o.ValueTerm(critic)])(batch)["loss_critic"]
        tensor(2.)
    """

    name = "critic"
    _metrics = ("explained_variance",)
    _choices: ClassVar = {"loss": _DISTANCES}

    def __init__(
        self,
        critic: nn.Module | None,
        *,
        coef: Scalar = 0.5,
        loss: str = "l2",
        clip: Scalar | None = None,
        max_loss: Scalar | None = None,
        value: Key | None = None,
        target: Key | None = None,
        value_norm: ValueNorm | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if critic is not None:
            check_module("critic", critic)
        check_number("The value coefficient", coef)
        check_bound("The value clip", clip)
        check_bound("max_loss", max_loss)
        check_value_norm(value_norm)
        self.critic = critic
        self.value_norm = value_norm
        self.coef = coef
        self.loss = loss
        self.clip = clip
        self.max_loss = max_loss
        self.value = None if value is None else as_key("value", value)
        self.target = None if target is None else as_key("target", target)

    def reads(self, layout: Layout) -> list[Key]:
        key = self.value or layout.state_value
        stored = [] if self.clip is None else [self._stored(key)]
        units = unit_keys(layout, key, self.value_norm)
        inputs = [key] if self.critic is None else keys_in(self.critic)
        return [*inputs, self.target or layout.value_target, *stored, *units]

    def forward(self, step: Decisions) -> TermOutput:
        distance, key = _DISTANCES[self.loss], self.value or step.layout.state_value
        target = step.read(self.target or step.layout.value_target)
        check_units(step.view, key, self.value_norm, "ValueTerm")
        if self.value_norm is not None:
            target = self.value_norm.normalize(target)
        value = step.value(self.critic, key)
        error = value - target
        loss = distance(error)
        if self.clip is not None:
            old = step.read(self._stored(key))
            loss = torch.maximum(loss, distance(old + within(value - old, self.clip) - target))
        metrics = self._labelled({"explained_variance": ExplainedVariance(error, target=target)})
        return TermOutput(bound(loss, None, self.max_loss), metrics, self.coef)

    def _stored(self, key: Key) -> Key:
        return key if self.critic is not None else join(path(key)[:-1], f"old_{path(key)[-1]}")
