"""What can be told about a TensorDict module without running it."""

from collections.abc import Iterable
from typing import Any

from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules import BatchRenorm1d, ConsistentDropoutModule, SafeModule, ValueOperator

from objectives._utils.checks import BatchFault
from objectives._utils.internals import BATCH_NORMS, DROPOUTS, children, is_hooked, takes_keywords
from objectives._utils.keys import Key, join, show, show_all
from objectives.batch.view import BatchView

PLAIN_MODULES = (TensorDictModule, SafeModule, ValueOperator)
_NORMS = (BATCH_NORMS, BatchRenorm1d)
_MODE_DEPENDENT = (*_NORMS, DROPOUTS, nn.RNNBase, nn.MultiheadAttention, nn.RReLU)
_PLAIN_FORWARDS = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)


def keys_in(module: Any) -> list[Key]:
    """What the module reads. A sequence's own list is from the time when it was built."""
    if type(module) in PLAIN_MODULES:
        return module.in_keys
    if _is_chain(module):
        return read_by(chained(module))
    return _declared(module, "in_keys")


def keys_out(module: Any) -> list[Key]:
    if isinstance(module, ProbabilisticTensorDictModule):
        return module.dist_sample_keys  # its out_keys only answers under the setting that it was built with
    return _declared(module, "out_keys")


def read_by(modules: Iterable[Any], written: Iterable[Key] = ()) -> list[Key]:
    """What modules that run in turn read, and none before them has written."""
    read, known = [], list(written)
    for module in modules:
        read += [key for key in keys_in(module) if key not in known]
        known += read + keys_out(module)
    return read


def state_keys(module: nn.Module) -> list[Key]:
    """The recurrent states: what the module reads, and writes for the next step."""
    return [key for key in keys_in(module) if join("next", key) in keys_out(module)]


def output_key(written: list[Key], view: BatchView, key: Key, role: str) -> Key:
    """The place of `key` among the keys that a module writes."""
    for place in view.layout.places(key):
        if place in written:
            return place
    raise KeyError(
        f"The {role} does not write {show(key)}; its out_keys are {show_all(written)}. "
        "Make it write that key, or name the key that it does write."
    )


def check_module(name: str, module: nn.Module) -> None:
    if not isinstance(module, nn.Module) or not keys_out(module):
        raise ValueError(
            f"{name} must be a TensorDict module, got a {type(module).__name__} without out_keys. "
            "Wrap a network in TensorDictModule(network, in_keys=[...], out_keys=[...])."
        )


def refuse_llm_wrapper(module: Any) -> None:
    if hasattr(module, "input_mode") and hasattr(module, "pad_output"):
        raise ValueError(
            f"{type(module).__name__} is one of TorchRL's LLM wrappers. Use TokenScorer(wrapper.model) and "
            "from_torchrl(batch) of objectives.lm, or give the wrapper to objectives.compat.GRPOLoss."
        )


def random_layer_fault(actor: Any, used: Iterable[Any]) -> BatchFault | None:
    """The error for a layer in the `used` parts of the actor whose output differs from call to call."""
    layer = random_layer(used)
    if layer is None:
        return None
    name = next((name for name, part in actor.named_modules() if part is layer), "")
    is_norm = isinstance(layer, _NORMS)
    fix = "It is in training mode. Call actor.eval() before acting, and keep that mode in training"
    if is_norm and layer.running_mean is None:
        fix = "It keeps no running statistics. Use LayerNorm in its place"
    return BatchFault(
        "batch_norm" if is_norm else "dropout",
        f"The actor's {type(layer).__name__} {name} gives the same step another log-prob at each call, so "
        f"the ratio would differ from 1 before any update. {fix}, or take the layer out.",
    )


def random_layer(modules: Iterable[Any]) -> Any:
    """The first layer whose output differs from call to call, or None.

    A module that turns such layers off while it runs says so with `is_deterministic = True`.
    """
    for module in modules:
        if isinstance(module, _MODE_DEPENDENT) and _is_random(module):
            return module
        # TorchRL's consistent dropout stores its mask with the step.
        parts = children(module) if isinstance(module, nn.Module) else None
        if parts and type(module) is not ConsistentDropoutModule:
            found = random_layer(parts.values())
            if found is not None and not getattr(module, "is_deterministic", False):
                return found
    return None


def _is_random(layer: Any) -> bool:
    if isinstance(layer, _NORMS):
        return layer.training or layer.running_mean is None
    rate = layer.p if isinstance(layer, DROPOUTS) else getattr(layer, "dropout", 1)
    return layer.training and rate > 0 and getattr(layer, "num_layers", 2) > 1


def unchain(module: nn.Module) -> list[nn.Module]:
    """The modules that a plain sequence runs, in order."""
    if type(module) in PLAIN_MODULES or not _is_chain(module) or is_hooked(module):
        return [module]
    return [leaf for child in chained(module) for leaf in unchain(child)]


def chained(sequence: TensorDictSequential) -> list[nn.Module]:
    return list(children(children(sequence)["module"]).values())


def is_plain(module: Any) -> bool:
    """Whether calling the module does no more than to call its network on its `in_keys`."""
    if type(module) not in PLAIN_MODULES or is_hooked(module):
        return False
    return not (module.method or module.method_kwargs or takes_keywords(module)) and module.inplace is True


def _is_chain(module: Any) -> bool:
    return getattr(type(module), "forward", None) in _PLAIN_FORWARDS and not module.partial_tolerant


def _declared(module: Any, keys: str) -> list[Key]:
    module = module.module if isinstance(module, DistributedDataParallel) else module
    return [*getattr(module, keys, ()), *getattr(module, f"optional_{keys}", ())]
