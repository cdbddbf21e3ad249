"""`audit`, which runs the checks in order."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase

from objectives._utils.checks import BatchFault
from objectives._utils.preserve import preserved
from objectives.auditing import data, model, order, packing
from objectives.auditing.probe import Probe
from objectives.auditing.ratio import first_ratio
from objectives.auditing.report import AuditReport, Finding, Note
from objectives.loss.objective import unwrap

_OF_STEPS = (data.episode_ends, order.time_order)
_OF_LAYOUT = {
    "token": (data.token_entries, packing.undeclared, packing.missed_starts, packing.entries_per_row)
}


def audit(loss: Any, batch: TensorDictBase) -> AuditReport:
    """Look for faults in `batch` or `loss` that would spoil training and raise no error.

    Run it once on a fresh batch, after the advantages and before any update. It takes a few passes
    without gradient over the whole batch, and one with gradient over a row. The batch, the weights, their
    gradients, the modes and the random state stay as they are.

    Args:
        loss: An `Objective`, which may be compiled or wrapped in DDP, or a loss of `objectives.compat`.
        batch: The batch that you are about to train on.

    Returns:
        An `AuditReport`, which is true when nothing was found.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(log_prob=[0.0], old_log_prob=[0.0], advantage=[torch.nan], batch_size=[1])
        >>> [finding.check for finding in o.audit(o.ppo(None, None), batch).findings]
        ['non_finite']
    """
    convert = getattr(loss, "as_tokens", lambda batch: batch)  # the drop-ins for language models have one
    loss = loss.as_objective(batch) if hasattr(loss, "as_objective") else unwrap(loss)
    found: list[Finding] = []
    with preserved(loss), torch.no_grad():
        try:
            for finding in _checks(Probe(loss, torch.enable_grad()(convert)(batch))):
                found.append(finding)  # what came before an error is kept
        except BatchFault as fault:
            if all(finding.check != fault.check for finding in found):
                found.append(Finding(fault.check, str(fault)))
        except (KeyError, ValueError) as error:
            found.append(Finding("call", f"The loss cannot run on this batch. {error.args[0]}"))
    notes: list[Finding] = [finding for finding in found if isinstance(finding, Note)]
    return AuditReport([finding for finding in found if not isinstance(finding, Note)], notes)


def _checks(probe: Probe) -> Iterator[Finding]:
    for check in (
        data.masks,
        data.groups,
        data.unread_reference,
        *_OF_LAYOUT.get(probe.layout.decision, _OF_STEPS),
        data.critic_state,
    ):
        yield from check(probe)
    # After any of these, the later checks would only report its consequences.
    for check in (data.nothing_valid, data.non_finite, model.non_finite_weights, model.impossible_actions):
        blocking = list(check(probe))
        if blocking:
            yield from blocking
            return
    for check in (
        model.non_finite_loss,
        *((packing.leaking_actor,) if probe.layout.positions_in(probe.batch) else ()),
        first_ratio,
        model.summed_agents,
        model.kl_clamps,
        model.idle_weights,
    ):
        yield from check(probe)
