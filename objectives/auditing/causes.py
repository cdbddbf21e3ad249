"""Possible causes of a first ratio other than 1. Each function returns a finding if its cause fits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from objectives._utils.keys import show
from objectives._utils.numerics import clamp_log_ratio
from objectives._utils.preserve import preserved
from objectives.auditing.gap import TOLERANCE, Gap
from objectives.auditing.report import Finding
from objectives.scoring.heads import CategoricalHead, OneHotHead, TanhNormalHead
from objectives.scoring.modules import state_keys
from objectives.scoring.stored_actions import ScoredHead
from objectives.scoring.workspace import Workspace

_HALVES = (torch.bfloat16, torch.float16)
_EVAL = "Call .eval() on the actor for both acting and training, or take those layers out."


def random_layers(gap: Gap) -> Finding | None:
    actor = gap.probe.actor
    if actor is None or gap.size(_in_mode(gap, training=False), gap.live) < 0.2 * gap.size(gap.live):
        return None
    kind, name = _mode_dependent(actor)
    return Finding(kind, f"Its log-probs change with the train mode of {name}. {_EVAL}")


def sampled_in_training_mode(gap: Gap) -> Finding | None:
    actor = gap.probe.actor
    if actor is None or not 0.4 < gap.size(_in_mode(gap, training=True), gap.live) / gap.size(gap.live) < 2:
        return None
    kind, name = _mode_dependent(actor)
    return Finding(
        kind,
        f"That is about as much as train mode changes it through {name}, so it probably acted in that mode. "
        f"{_EVAL} If it did not, its weights have changed since.",
    )


def shuffled_steps(gap: Gap) -> Finding | None:
    is_recurrent = gap.probe.actor is not None and state_keys(gap.probe.actor)
    if not is_recurrent or not gap.is_closed_by(gap.of(gap.probe.score(recurrent=False))):
        return None
    return Finding(
        "recurrent",
        "Scored one at a time the steps agree, so they were shuffled, and the network reads the last batch "
        "dimension as time. Keep its next state in the batch, or sample whole sequences.",
    )


def saturated_tanh(gap: Gap) -> Finding | None:
    scored = gap.head
    if scored is None:
        return None
    if isinstance(scored.head, TanhNormalHead):
        unit = (scored.action - scored.head.centre) / scored.head.radius
    elif "Tanh" in repr(getattr(getattr(scored.head, "distribution", None), "transforms", "")):
        unit = scored.action / scored.action.abs().max()
    else:
        return None
    if (gap.off & (scored.per_decision((unit.abs() > 0.99).float()) == 0)).any():
        return None
    return Finding(
        "saturated_tanh",
        "All of those actions lie at the edge of the tanh, where it cannot be inverted. Keep the loc and "
        "scale that the collector stored, or run Rescore(actor) on each rollout.",
    )


def action_mask(gap: Gap) -> Finding | None:
    scored = gap.head
    if scored is None or not isinstance(scored.head, CategoricalHead):
        return None
    logits = scored.head.log_probs
    for key, entry in gap.probe.batch.items(True, True):
        if not isinstance(entry, Tensor) or entry.shape != logits.shape or key == scored.key:
            continue
        if gap.is_closed_by(_log_prob(scored, logits.masked_fill(entry == 0, -torch.inf))):
            return Finding(
                "action_mask",
                f"With {show(key)} as its action mask it agrees, so that mask was used when acting only. "
                "Make the head a MaskedCategorical that reads it.",
            )
    return None


def temperature(gap: Gap) -> Finding | None:
    scored = gap.head
    if scored is None or not isinstance(scored.head, CategoricalHead):
        return None
    logits = scored.head.log_probs
    return fit_temperature(gap, lambda factor: _log_prob(scored, logits * factor))


def fit_temperature(gap: Gap, sharpened: Callable[[float], Tensor | None]) -> Finding | None:
    """Fit the factor on the logits by secant steps, from the live policy's 1."""
    (before, then), factor = (1.0, gap.live), 1.1
    for _ in range(8):
        now = sharpened(factor)
        if now is None:
            return None
        slope = ((now - then) / (factor - before))[gap.mask]
        step = (((gap.stored - now)[gap.mask] * slope).sum() / slope.square().sum()).item()
        (before, then), factor = (factor, now), min(max(factor + step, factor / 4), factor * 4)
        if not abs(step) > 1e-3:
            break
    if not gap.is_closed_by(then):
        return None
    return Finding(
        "temperature",
        f"It agrees at {1 / factor:.3g} times the temperature that the loss scores with. Use the sampler's "
        "temperature on both sides.",
    )


def half_precision(gap: Gap) -> Finding | None:
    probe, stored = gap.probe, gap.stored[gap.mask]
    weights = [] if probe.actor is None else list(probe.actor.parameters())
    device = stored.device.type
    for dtype in _HALVES:
        used = any(weight.dtype is dtype for weight in weights)
        used |= torch.equal(stored.to(dtype).to(stored), stored)
        used |= torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is dtype
        noise = 8 * torch.finfo(dtype).eps * (1 + stored.abs().mean().item())
        if used and gap.size(gap.live) < noise:
            break
        if probe.actor is not None and gap.size(gap.live) < noise and not torch.is_autocast_enabled(device):
            with torch.autocast(device, dtype):
                if gap.size(gap.of(probe.score()).to(dtype)) < 0.5 * gap.size(gap.live):
                    break
    else:
        return None
    return Finding(
        "half_precision",
        f"That is the rounding noise of {dtype}, which one side computes or stores in. Keep log-probs in "
        "float32, and run Rescore(actor) on each rollout under the settings that you train with.",
    )


def truncating_side(gap: Gap) -> str | None:
    """Name the side that rules out some choices, which raises the probability of all the others."""
    one_sided = gap.values.max() < TOLERANCE or gap.values.min() > -TOLERANCE
    if not one_sided or gap.off.sum() < 8 or gap.values.std() < TOLERANCE:
        return None
    return "the sampler" if gap.values.mean() < 0 else "the loss's actor"


def truncation(gap: Gap) -> Finding | None:
    side = truncating_side(gap)
    if side is None or gap.head is None or not isinstance(gap.head.head, CategoricalHead):
        return None
    return Finding(
        "action_mask",
        f"It errs to one side only, as when {side} alone uses an action mask or top-k. Store the mask with "
        "each step, and make the head a MaskedCategorical that reads it.",
    )


def stale_weights(gap: Gap) -> Finding | None:
    genuine = _stored_parameters_agree(gap)
    if genuine is None:  # true log-probs of any earlier policy give ratios that average 1
        ratio = clamp_log_ratio(gap.values).exp()
        genuine = bool((ratio.mean() - 1).abs() < 5 * ratio.std() / math.sqrt(len(ratio)))
    if not genuine:
        return None
    return Finding(
        "stale_weights",
        "The stored log-probs are sound, but another policy's: the weights or an input normaliser changed "
        "after the batch was drawn. Call collector.update_policy_weights_() after each update, and audit "
        "before the first one; if the lag is meant, add a Correction (delay_actor=True on a loss of "
        "objectives.compat).",
    )


def unknown(gap: Gap) -> Finding:
    cause = "No known cause fits: the sampler and the loss differ in how they compute it."
    if _stored_parameters_agree(gap) is False:
        cause = (
            "The stored distribution does not give that log-prob either, so the action or the log-prob was "
            "changed after the draw, by a clip or a rescaling perhaps."
        )
    fix = "Store the action and its log-prob exactly as the actor drew them."
    return Finding("ratio", f"The mean log-ratio is {gap.values.mean():.3g}. {cause} {fix}")


def _in_mode(gap: Gap, training: bool) -> Tensor:
    with preserved(gap.probe.loss):
        if all(module.training == training for module in gap.probe.loss.modules()):
            return gap.live
        gap.probe.loss.train(training)
        return gap.of(gap.probe.score())


def _mode_dependent(actor: nn.Module) -> tuple[str, str]:
    for name, module in actor.named_modules():
        if "BatchNorm" in type(module).__name__ or "BatchRenorm" in type(module).__name__:
            return "batch_norm", f"the batch norm {name}"
    names = [name for name, module in actor.named_modules() if "Dropout" in type(module).__name__]
    return "dropout", f"the dropout {names[0]}" if names else "its dropout"


def _log_prob(scored: ScoredHead, logits: Tensor) -> Tensor:
    """The log-prob of a categorical head's stored action under other logits."""
    kind = OneHotHead if isinstance(scored.head, OneHotHead) else CategoricalHead
    return scored.per_decision(kind(logits).log_prob(scored.action))


def _stored_parameters_agree(gap: Gap) -> bool | None:
    """Whether the stored distribution gives the stored log-prob; `None` if none is stored."""
    scored = gap.head
    # Beside a sampler's own log-prob, the stored parameters are those of Rescore.
    if scored is None or not scored.draw.parameter_keys or gap.key == gap.probe.layout.generation_log_prob:
        return None
    try:
        old = scored.draw.heads(Workspace(gap.probe.view, gap.probe.valid), lambda entry: entry)[scored.key]
    except KeyError:
        return None
    return gap.is_closed_by(scored.per_decision(old.log_prob(scored.action)))
