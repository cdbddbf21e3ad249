"""Finds the operations that would make an accelerator wait, on any device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from objectives._utils.internals import TorchDispatchMode
from objectives.scoring.actor_parts import stages_of

_OPERATORS = {"_local_scalar_dense", "is_nonzero", "equal"}  # these give a Python value
_OPERATORS |= {
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
}  # their shape depends on the data
_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.cpu)  # on the host, these reach no operator


@contextlib.contextmanager
def watch(networks: Sequence[nn.Module]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield two lists, which collect the waits outside of the user's networks and those inside them."""
    outside, inside, running = list[str](), list[str](), list[nn.Module]()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = func.__name__.partition(".")[0]
            by_mask = name == "index" and any(getattr(i, "dtype", None) is torch.bool for i in args[1])
            if name in _OPERATORS or by_mask or "c10d" in func.namespace:
                (inside if running else outside).append(name)
            return func(*args, **(kwargs or {}))

    class Methods(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in _METHODS:
                (inside if running else outside).append(func.__name__)
            return func(*args, **(kwargs or {}))

    stages = {stage for network in networks for stage in stages_of(network) if isinstance(stage, nn.Module)}
    with contextlib.ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(stage.register_forward_pre_hook(lambda each, _: running.append(each)))
            hooks.enter_context(
                stage.register_forward_hook(lambda each, *_: running.remove(each), always_call=True)
            )
        with Methods(), Operators():
            yield outside, inside
