"""The private parts of torch, tensordict and torchrl that we need. Our tests watch each."""

import functools
import traceback
from typing import Any

import torch
from tensordict import TensorDict, unravel_key_list
from tensordict.nn import ProbabilisticTensorDictModule, composite_lp_aggregate
from torch import nn
from torch.utils import _pytree as pytree  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torchrl.data import ReplayBuffer

DROPOUTS = nn.modules.dropout._DropoutNd
BATCH_NORMS = nn.modules.batchnorm._BatchNorm
# Where ATen's operators have Python names.
BINDINGS = (torch, torch.Tensor, torch._C._nn, torch._C._linalg)  # type: ignore[attr-defined]


def lookup(batch: Any, key: Any) -> Any:
    """`batch.get(key, None)`, without the exception that it raises and catches for an absent entry."""
    entry = batch
    for name in (key,) if type(key) is str else key:
        if type(entry) is not TensorDict or type(name) is not str:
            return batch.get(key, None)
        if (entry := entry._tensordict.get(name)) is None:
            break
    return entry


def scalars(entries: dict[str, torch.Tensor]) -> TensorDict:
    """`TensorDict(entries, batch_size=())`, without checking each entry again."""
    return TensorDict._new_unsafe(entries, batch_size=torch.Size(), nested=False)


def children(module: nn.Module) -> dict[str, Any]:
    """The submodules by name, to read and write. Unlike `children()`, it keeps a module that stands twice."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters by name, far faster than `parameters(recurse=False)`."""
    return module._parameters


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(hooks or module._backward_pre_hooks) or "forward" in module.__dict__


def output_is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def clear_pre_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()


def takes_keywords(module: Any) -> bool:
    """Whether a `TensorDictModule` passes its inputs by name, or reads them with options."""
    return bool(module._kwargs or module._get_kwargs)


def log_prob_keys(module: Any) -> tuple[list[Any], bool]:
    """Where an actor writes its log-probs, and whether it sums them over its heads.

    The public property raises under any `composite_lp_aggregate` but the one that the module was built with.
    """
    if not isinstance(module, ProbabilisticTensorDictModule):
        own = [part for part in module.modules() if isinstance(part, ProbabilisticTensorDictModule)]
        if own and log_prob_keys(own[-1])[1] != composite_lp_aggregate():
            return log_prob_keys(own[-1])
        return unravel_key_list(getattr(module, "log_prob_keys", [])), composite_lp_aggregate()
    aggregated = module._composite_lp_aggreate_at_init
    return unravel_key_list([module._log_prob_key] if aggregated else module._log_prob_keys), aggregated


def uncompiled(module: Any) -> Any:
    """What `torch.compile` wrapped, or else `module`."""
    return children(module).get("_orig_mod", module) if isinstance(module, nn.Module) else module


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an ATen operator changes in place."""
    is_batch_norm = "batch_norm" in operator._schema.name  # whose schema does not declare it
    return [
        (position, each.name)
        for position, each in enumerate(operator._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or (is_batch_norm and "running_" in each.name)
    ]


@functools.cache
def writing_overload(operator: Any) -> tuple[Any, str] | None:
    """The overload of an ATen operator that writes its result into one more argument, and its name."""
    wanted = [(each.name, each.type, False) for each in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        other = getattr(operator.overloadpacket, name)
        found = [(each.name, each.type, each.is_out) for each in other._schema.arguments]
        # A generated one would only copy the result.
        if found and found[:-1] == wanted and found[-1][2] and torch.Tag.generated not in other.tags:
            return other, found[-1][0]
    return None


def below_autograd() -> Any:
    """A context as fast as `torch.inference_mode`, whose results are ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def assert_on_device(condition: torch.Tensor, error: Exception) -> None:
    """Raises `error` on the host. An accelerator fails with an assertion of its own, and nothing waits."""
    try:
        torch._assert_async(condition, str(error.args[0]))
    except RuntimeError:
        raise error from None


def allowed_indices(distribution: Any) -> torch.Tensor | None:
    """The `indices` that a `MaskedCategorical` was given in place of a mask."""
    return distribution._mask if distribution._sparse_mask else None


def is_read_from_a_buffer() -> bool:
    """Whether the caller runs as a replay buffer's transform, on what is being taken out of it.

    A buffer wraps any callable without telling it, and a plain one leaves no mark on the batch.
    """
    return any(
        frame.f_code.co_name in ("_sample", "__getitem__")
        and isinstance(frame.f_locals.get("self"), ReplayBuffer)
        for frame, _ in traceback.walk_stack(None)
    )
