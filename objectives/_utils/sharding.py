"""FSDP finds the tensors that a module returns, to hook its backward pass, but not inside a TensorDict."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from tensordict import is_tensor_collection
from torch import nn


def refusing_sharded_tensordicts(root: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Within a call of `root`, refuse any trained module that FSDP shards and that returns a TensorDict."""
    if not (dist.is_available() and dist.is_initialized() and torch.is_grad_enabled()):
        return contextlib.nullcontext()
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    sharded = [
        module
        for module in root.modules()
        if isinstance(module, (FSDPModule, FullyShardedDataParallel))
        and any(weight.requires_grad for weight in module.parameters())
    ]
    if not sharded:
        return contextlib.nullcontext()
    for module in sharded:
        if hasattr(module, "out_keys"):  # it may be run by another method than its call, such as get_dist
            raise _refusal(module)
    hooks = contextlib.ExitStack()
    for module in sharded:
        hooks.enter_context(module.register_forward_hook(_check_output))
    return hooks


def _check_output(module: nn.Module, _: Any, output: Any) -> None:
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    if any(map(is_tensor_collection, parts)):
        raise _refusal(module)


def _refusal(module: nn.Module) -> ValueError:
    name = type(module).__name__.removeprefix("FSDP")
    return ValueError(
        f"A {name} is sharded with FSDP, but it returns a TensorDict. FSDP cannot see inside one, so the "
        "weights would get no gradient. Shard only the modules in it that return tensors, such as "
        "scorer.model of a TokenScorer, or the .module of a TensorDictModule."
    )
