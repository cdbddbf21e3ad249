"""What can be told about a TensorDict module without running it."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules import SafeModule, ValueOperator

from objectives._utils.keys import Key, join, missing, show, show_all
from objectives.batch.view import BatchView

_PLAIN_MODULES = (TensorDictModule, SafeModule, ValueOperator)
_PLAIN_FORWARDS = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)


def keys_in(module: nn.Module) -> list[Key]:
    return list(getattr(_unwrapped(module), "in_keys", ()))


def keys_out(module: nn.Module) -> list[Key]:
    return list(getattr(_unwrapped(module), "out_keys", ()))


def state_keys(module: nn.Module) -> list[Key]:
    """The recurrent states: what the module reads, and writes for the next step."""
    return [key for key in keys_in(module) if join("next", key) in keys_out(module)]


def output_key(written: list[Key], view: BatchView, key: Key, role: str) -> Key:
    """The place of `key` among the keys that a module writes."""
    for place in view.layout._places(key):
        if place in written:
            return place
    raise KeyError(
        f"The {role} does not write {show(key)}; its out_keys are {show_all(written)}. "
        "Make it write that key, or name its key in the layout."
    )


def check_module(name: str, module: nn.Module) -> None:
    if not isinstance(module, nn.Module) or not keys_out(module):
        raise ValueError(
            f"{name} must be a TensorDict module, got a {type(module).__name__} without out_keys. "
            "Wrap a network in TensorDictModule(network, in_keys=[...], out_keys=[...])."
        )


def unchain(module: nn.Module) -> list[nn.Module]:
    """The modules that a plain sequence runs, in order."""
    plain = type(module).forward in _PLAIN_FORWARDS and not module.partial_tolerant
    if not plain or _is_hooked(module):
        return [module]
    return [leaf for child in chained(module) for leaf in unchain(child)]


def chained(sequence: TensorDictSequential) -> list[nn.Module]:
    children = sequence.module
    return list(children.values() if isinstance(children, nn.ModuleDict) else children)


def is_plain(module: Any) -> bool:
    """Whether calling the module does no more than to call its network on its `in_keys`."""
    if type(module) not in _PLAIN_MODULES or _is_hooked(module):
        return False
    options = module.method or module.method_kwargs or module._kwargs or module._get_kwargs
    return not options and module.inplace is True


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedDataParallel) else module


def likely_cause(module: nn.Module, entries: TensorDictBase) -> Exception | None:
    """Name the input that made a network fail, where that is plain to see."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    for key in keys_in(module):
        entry = entries.get(key, None)
        if entry is None and key not in state_keys(module):  # a missing state means zeros
            return missing([key], entries, "A network reads it: keep it in the batch, or correct in_keys.")
        if not isinstance(entry, Tensor) or not weights:
            continue
        if all(entry.device != weight.device for weight in weights):
            return ValueError(
                f"{show(key)} is on {entry.device}, but the network that reads it is on {weights[0].device}. "
                "Move the batch with batch.to(device)."
            )
        autocast = torch.is_autocast_enabled(entry.device.type) and entry.dtype is not torch.float64
        if entry.is_floating_point() and not autocast and all(entry.dtype != w.dtype for w in weights):
            return ValueError(
                f"{show(key)} has dtype {entry.dtype}, but the network that reads it has {weights[0].dtype}. "
                "Cast one of them; TorchRL's DoubleToFloat transform does so for an environment."
            )
    return None
