"""Changes to a user's model that last for one call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Run `forward` in place of the module's own. Its hooks, such as FSDP's, still run around it."""
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and keep the gradient checkpointing that this mode would turn off."""
    with ExitStack() as stack:
        stack.enter_context(_eval_mode(model))
        for layer in checkpointed_layers(model):
            stack.enter_context(replaced_forward(layer, partial(_checkpointed, layer, layer.forward)))
        yield


@contextmanager
def calling_model(model: nn.Module) -> Iterator[None]:
    """Turn dropout and cuDNN's attention off during a call, and then give an FSDP2 model its shards back."""
    # A layer that is run again in the backward pass must take the same kernel both times.
    kernels = nullcontext() if has_checkpoint_wrappers(model) else _without_cudnn_attention()
    with without_dropout(model), kernels:
        yield
    if not torch.is_grad_enabled():
        # FSDP2 frees the root's weights in backward. Until then, an optimiser would be built on their copies.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def checkpointed_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that the user asked to be run again in the backward pass, if there will be one."""
    if not torch.is_grad_enabled():
        return []
    return [
        m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing
    ]


def has_checkpoint_wrappers(model: nn.Module) -> bool:
    """Whether torch's own wrappers, which we cannot patch, will run layers again in a backward pass."""
    return torch.is_grad_enabled() and any(type(m).__name__ == "CheckpointWrapper" for m in model.modules())


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds and keeps a plan for each shape, and nearly every call here has a new one."""
    cuda = torch.backends.cuda
    enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(enabled and not cuda.math_sdp_enabled())  # it stays if the user singled it out
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(enabled)


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _checkpointed(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any) -> Any:
        with _eval_mode(layer), _without_cudnn_attention():  # The second run comes during backward.
            return forward(*args, **kwargs)

    return layer._gradient_checkpointing_func(run, *args)
