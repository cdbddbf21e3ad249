"""What keeps a wrong batch, a NaN or an infinity out of the weights."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from objectives import audit
from objectives.recipes.run.errors import RunError, note

# The audit's other checks expect a batch that no step has been taken on.
_CAUSES = ("non_finite", "forbidden_action", "call")
# A sound batch can get these findings by chance. Any other shows that the update would be wrong.
_WARNINGS = ("no_signal", "no_gradient", "kl_clamp", "half_precision", "group_of_one", "nothing_valid")


def audit_first_batch(loss: nn.Module, batch: TensorDictBase, *, warn: bool) -> None:
    for finding in audit(loss, batch).findings:
        message = f"the first batch fails the audit ({finding.check}). {finding.message}"
        if finding.check not in _WARNINGS:
            raise RunError(message)
        if warn:
            note(f"warning: {message}")


class GuardedStep:
    """Clips the gradient, steps and clears the gradient, all without waiting for the device.

    A fused optimiser takes a divisor for the gradient and a flag that cancels the step, both as tensors;
    they are there for ``torch.amp.GradScaler``. The first non-finite loss or gradient raises the flag, and
    it stays up, so that `check` finds the weights as the bad batch met them. Where the optimiser would ignore
    those two tensors, the result is the same, but each step waits for the device.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, *, max_grad_norm: float | None) -> None:
        self.optimizer = optimizer
        self._max_grad_norm = max_grad_norm
        self._weights = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        device = self._weights[0].device
        self._halted = torch.zeros((), device=device)
        self._skipped = torch.zeros((), device=device)
        self._is_fused = bool(optimizer.defaults.get("fused")) and _can_cancel_a_step(device)

    @torch.no_grad()
    def clip(self, total: Tensor) -> Tensor:
        """Call after ``backward``. Has the next `step` clip the gradient, and returns its norm.

        With several ranks, `total` is the merged loss, so that all of them skip the same steps.
        """
        gradients = [parameter.grad for parameter in self._weights if parameter.grad is not None]
        parts = gradients[0] if len(gradients) == 1 else torch.stack(torch._foreach_norm(gradients))
        norm = torch.linalg.vector_norm(parts.float())
        both = norm + total
        self._halted.masked_fill_((both - both).isnan(), 1.0)  # half the kernels of `isfinite`
        self._skipped += self._halted
        divisor = None if self._max_grad_norm is None else (norm / self._max_grad_norm).clamp_(min=1.0)
        if self._is_fused:
            vars(self.optimizer).update(found_inf=self._halted, grad_scale=divisor)
        elif divisor is not None:
            torch._foreach_div_(gradients, divisor)
        return norm

    def step(self) -> None:
        """Call after `clip`. Steps the optimiser, unless the loss or gradient is not finite."""
        if self._is_fused or not self._halted:
            self.optimizer.step()
        for name in ("found_inf", "grad_scale"):
            vars(self.optimizer).pop(name, None)
        for parameter in self._weights:
            parameter.grad = None

    def check(self, loss: nn.Module, batches: Sequence[TensorDictBase]) -> None:
        """Stop the run if a step was skipped, and audit its batch.

        This waits for the device, so call it once an epoch, with that epoch's `batches` in their order.
        """
        skipped = int(self._skipped.item())
        if not skipped:
            return
        findings = audit(loss, batches[max(len(batches) - skipped, 0)]).findings
        causes = [finding.message for finding in findings if finding.check in _CAUSES]
        advice = causes[0] if causes else "The batch itself is finite."
        raise RunError(
            "the loss or its gradient is not finite, so the step was skipped. "
            f"{advice} If training has diverged, lower --lr."
        )


def _can_cancel_a_step(device: torch.device) -> bool:
    """Fused Adam on MPS ignores the flag and the divisor before torch 2.13."""
    weight = torch.zeros(1, device=device)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.Adam([weight], fused=True)
    vars(optimizer).update(found_inf=torch.ones((), device=device))
    optimizer.step()
    return not weight.item()
