"""Checks of what the networks make of the batch."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from objectives._utils.keys import join, path, show
from objectives._utils.preserve import preserved
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding
from objectives.functional.kl import KL

_BINDING_SHARE = 0.1


def non_finite_weights(probe: Probe) -> Iterator[Finding]:
    spoilt = [name for name, weight in probe.loss.named_parameters() if not weight.isfinite().all()]
    if spoilt:
        yield Finding(
            "non_finite",
            f"{len(spoilt)} parameters are not finite, first {spoilt[0]}. An earlier update had a non-finite "
            "gradient: go back to a checkpoint, and audit the batch of that update.",
        )


def impossible_actions(probe: Probe) -> Iterator[Finding]:
    scores = probe.scores
    live = {head.key: head.per_decision(head.log_prob) for head in scores.heads}
    for key, log_prob in (live or {probe.layout.log_prob: scores.log_prob}).items():
        if (log_prob == -torch.inf).any():
            yield Finding(
                "forbidden_action",
                f"The stored action of {show(key)} has probability 0 at "
                f"{probe.where(log_prob == -torch.inf)}. "
                "Its action mask forbids it, so the mask is probably the next step's, or was not applied "
                "when acting. Store the mask that was in force when the action was drawn.",
            )
        elif not log_prob.isfinite().all():
            yield Finding(
                "non_finite",
                f"The live log-prob of {show(key)} is not finite at {probe.where(~log_prob.isfinite())}. "
                "An action mask may allow nothing there, or a scale is 0 or negative. Allow at least one "
                "action or mask the step, and keep scales positive.",
            )


def non_finite_loss(probe: Probe) -> Iterator[Finding]:
    out = probe.loss(probe.batch)
    for key in probe.loss.out_keys:
        if key.startswith("loss") and not out[key].isfinite():
            yield Finding(
                "non_finite",
                f'"{key}" is {out[key].item()}, though what it reads is finite. A network or the term itself '
                "overflows: normalise the inputs and the rewards.",
            )


def summed_agents(probe: Probe) -> Iterator[Finding]:
    if probe.layout.per_agent:
        return
    for head in probe.scores.heads:
        group = probe.batch.get(join(path(head.key)[:1]), None)
        if isinstance(group, TensorDictBase) and group.ndim > probe.batch.ndim:
            yield Finding(
                "summed_agents",
                f"{show(head.key)} has a dimension of {group.shape[-1]} that looks like agents, and their "
                "log-probs are summed into one ratio. For a ratio each, "
                f'pass layout=Agents("{path(head.key)[0]}").',
            )
            return


def kl_clamps(probe: Probe) -> Iterator[Finding]:
    for term in probe.terms:
        kl = getattr(term, "kl", None)
        if not isinstance(kl, KL) or kl.estimator == "exact":
            continue
        clamped, clamps = term(probe.step).loss, (kl.input_clamp, kl.output_clamp)
        try:
            kl.input_clamp = kl.output_clamp = None
            binds = (clamped != term(probe.step).loss) & probe.mask
        finally:
            kl.input_clamp, kl.output_clamp = clamps
        if binds.sum() > _BINDING_SHARE * probe.mask.sum():
            yield Finding(
                "kl_clamp",
                f'A clamp of "{term.name}" binds at {probe.where(binds)}, where the penalty then has no '
                f"gradient. Either input_clamp={term.kl.input_clamp} or output_clamp={term.kl.output_clamp} "
                "is too tight, or the other policy's log-probs were scored differently. "
                "Widen it, or score them alike.",
            )


def idle_weights(probe: Probe) -> Iterator[Finding]:
    weights = {name: weight for name, weight in probe.loss.named_parameters() if weight.requires_grad}
    if any(hasattr(weight, "device_mesh") for weight in weights.values()):
        return  # FSDP would reduce into .grad
    row = int(probe.mask.nonzero()[0, 0])
    # One row is cheap, and enough unless a network routes rows to different weights.
    idle = _idle(probe, slice(row, row + 1), weights)
    idle = _idle(probe, slice(None), weights) if idle else idle
    if idle is None:
        yield Finding(
            "no_gradient",
            '"total" has no gradient at all. The networks are frozen or run under no_grad, or the live '
            "log-prob was detached. Call requires_grad_(True) on them, and keep the graph.",
        )
    elif probe.actor is not None and not any(weight.requires_grad for weight in probe.actor.parameters()):
        yield Finding(
            "no_gradient", "Every parameter of the actor is frozen. Call requires_grad_(True) on it."
        )
    elif idle:
        yield Finding(
            "no_gradient",
            f"{len(idle)} of {len(weights)} parameters get no gradient: {', '.join(idle[:4])}"
            f"{', ...' if len(idle) > 4 else ''}. They are unused, or a detach cuts them off. "
            "Connect them or, if that is meant, freeze them with requires_grad_(False).",
        )


def _idle(probe: Probe, rows: slice, weights: dict[str, torch.nn.Parameter]) -> list[str] | None:
    """The weights that the loss does not reach; `None` if it has no graph."""
    with preserved(probe.loss), torch.enable_grad():
        total = probe.loss.eval()(probe.batch[rows])["total"]  # in train mode, batch norm refuses one row
    if not total.requires_grad:
        return None
    if not weights or probe.actor is None:  # without an actor, the graph is the user's and must survive
        return []
    gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    return [name for name, gradient in zip(weights, gradients, strict=True) if gradient is None]
