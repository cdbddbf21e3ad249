"""The suspects for a first ratio other than 1 that only tokens have."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from objectives.auditing.causes import fit_temperature, truncating_side
from objectives.auditing.gap import ENGINE_NOISE, Gap
from objectives.auditing.report import Finding, Note

_SHIFT_FIX = "Position t of a log-prob belongs to tokens[:, t], and comes from the logits at t - 1."


def shifted_tokens(gap: Gap) -> Finding | None:
    for shift in (1, -1):
        both = gap.mask & gap.mask.roll(shift, 1)
        if both.any() and gap.is_closed_by(gap.live.roll(shift, 1), both):
            side = "late" if shift > 0 else "early"
            return Finding(
                "shifted_tokens", f"The stored log-probs stand one position too {side}. {_SHIFT_FIX}"
            )
        rolled = with_logits(gap, functools.partial(torch.roll, shifts=shift, dims=1))
        if both.any() and rolled is not None and gap.is_closed_by(rolled, both & gap.mask.roll(-shift, 1)):
            return Finding(
                "shifted_tokens",
                "It agrees once the logits move by one position, so one side does not shift them. "
                f"{_SHIFT_FIX}",
            )
    return None


def padding_positions(gap: Gap) -> Finding | None:
    probe, layout = gap.probe, gap.probe.layout
    if probe.stored(layout.attention_mask) is None:
        return None
    padding = probe.view.flag(layout.attention_mask).byte().argmax(1)
    wrong, trained = gap.off.any(1), gap.mask.any(1)
    padded = trained & (padding > 0)
    by_pattern = (
        (trained & ~padded).any() and torch.equal(wrong, padded) and (wrong.sum() > 1 or trained.sum() < 4)
    )
    if not by_pattern and (
        not padded.any() or probe.actor is None or not gap.is_closed_by(_unpadded(gap, padding))
    ):
        return None
    return Finding(
        "padding_positions",
        "It depends on the padding to the left of a row, which one side counts as positions. Pass "
        "position_ids = attention_mask.cumsum(-1) - 1 and the attention mask to the model on both sides.",
    )


def temperature(gap: Gap) -> Finding | None:
    owner = _with_temperature(gap)
    if owner is None:
        return fit_temperature(gap, lambda factor: with_logits(gap, lambda logits: logits * factor))
    if owner.temperature == 1 or not gap.is_closed_by(_sharpened(gap, owner, owner.temperature)):
        return fit_temperature(gap, functools.partial(_sharpened, gap, owner))
    return Finding(
        "temperature",
        f"It agrees at a temperature of 1, {1 / owner.temperature:.3g} times the one that the loss scores "
        "with. Many servers return the log-probs from before the temperature. If yours drew at "
        f"{owner.temperature:g}, leave them out and run Rescore(scorer). If it drew at 1, score at 1.",
    )


def drawn_colder(gap: Gap) -> Finding | None:
    """Test the tokens themselves, for log-probs that agree only because they are from before a temperature.

    For tokens drawn from the scored policy, the slope of the log-likelihood in the logits' scale has a mean
    of 0, and its curvature is minus the slope's variance.
    """
    owner, step = _with_temperature(gap), 0.05
    if owner is None or getattr(owner, "top_p", None) is not None:  # top-p's set jumps with the temperature
        return None
    below, above = ((_sharpened(gap, owner, 1 + s) - gap.live)[gap.mask].sum().item() for s in (-step, step))
    slope, variance = (above - below) / (2 * step), -(above + below) / step**2
    if not (variance > 1 and slope > max(4 * variance**0.5, 0.1 * variance)):
        return None
    return Finding(
        "temperature",
        "The sampler's log-probs agree with the loss's, but the tokens are likelier than draws from them "
        "would be. So it drew at a lower temperature, or with top-k, top-p or greedily, and returned the "
        "log-probs from before that. Give the scorer the sampler's settings, and run Rescore(scorer) in "
        "place of keeping those log-probs.",
    )


def other_engine(gap: Gap) -> Finding | None:
    if gap.size(gap.live) >= ENGINE_NOISE:
        return None
    is_declared = gap.probe.stored(gap.probe.layout.generation_log_prob) is not None
    return (Note if is_declared else Finding)(
        "other_engine",
        f"The log-ratios have a root mean square of {gap.size(gap.live):.2g}, about as much as two engines "
        "differ on the same weights. Keep the sampler's as generation_log_prob, run Rescore(scorer), and add "
        "a Correction. If the loss's own model sampled, its weights have changed a little since.",
    )


def _with_temperature(gap: Gap) -> Any:
    modules = [] if gap.probe.actor is None else gap.probe.actor.modules()
    return next(
        (each for each in modules if isinstance(getattr(each, "temperature", None), int | float)), None
    )


def _sharpened(gap: Gap, owner: Any, factor: float) -> Tensor:
    original = owner.temperature
    try:
        owner.temperature = original / factor
        return gap.of(gap.probe.score())
    finally:
        owner.temperature = original


def truncation(gap: Gap) -> Finding | None:
    side = truncating_side(gap)
    if side is None:
        return None
    return Finding(
        "top_p",
        f"It errs to one side only, as when {side} alone uses top-p or top-k. "
        "Use it on both sides or on neither.",
    )


def with_logits(gap: Gap, change: Callable[[Tensor], Tensor]) -> Tensor | None:
    """The log-probs with the output of the actor's vocabulary layer changed; `None` if it has none."""
    probe = gap.probe
    tokens = probe.stored(probe.layout.tokens)
    if probe.actor is None or tokens is None:
        return None
    layers = [m for m in probe.actor.modules() if isinstance(m, nn.Linear) and m.out_features > tokens.max()]
    changed = []

    def hook(module: nn.Module, inputs: Any, logits: Any) -> Any:
        if isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[-1] == module.out_features:
            changed.append(True)
            return change(logits)
        return logits

    if not layers:
        return None
    with layers[-1].register_forward_hook(hook):
        log_prob = gap.of(probe.score())
    return log_prob if changed else None


def _unpadded(gap: Gap, padding: Tensor) -> Tensor:
    """The log-probs with each row's padding moved to its right."""
    batch, (_, width) = gap.probe.batch, gap.mask.shape
    columns = torch.arange(width, device=padding.device)
    moved, order = batch.copy(), (columns + padding[:, None]) % width
    for key, entry in batch.items(True, True):
        if isinstance(entry, Tensor) and entry.shape == gap.mask.shape:
            moved.set(key, entry.gather(1, order))
    return gap.of(gap.probe.score(moved)).gather(1, (columns - padding[:, None]) % width)
