"""The backward pass of a loss that DDP wraps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from objectives._utils.internals import uncompiled


def backward_on_replica(loss: Any, total: Tensor) -> None:
    """`total.backward()`, such that DDP does not wait for the gradient of a parameter that was not used."""
    replica = uncompiled(loss)
    if isinstance(replica, DistributedDataParallel) and replica.require_backward_grad_sync:
        if replica.find_unused_parameters:
            replica.reducer.prepare_for_backward([total])  # its own search does not look inside a TensorDict
        else:
            total = _Reaching.apply(
                total, *(weight for weight in replica.parameters() if weight.requires_grad)
            )
    total.backward()


class _Reaching(torch.autograd.Function):
    """Makes the backward pass visit each weight, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, *weights: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *(None for _ in ctx.needs_input_grad[1:])
