"""Finding the operations that would make an accelerator wait, on any device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from objectives.scoring.actor_parts import stages_of

_READS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "equal",
    "is_nonzero",
}


class Syncs:
    """The waits seen, apart from and inside the user's own networks."""

    def __init__(self) -> None:
        self.own: list[str] = []
        self.in_networks: list[str] = []
        self.depth = 0

    def add(self, name: str) -> None:
        (self.in_networks if self.depth else self.own).append(name)

    def enter(self, *_: Any) -> None:
        self.depth += 1

    def leave(self, *_: Any) -> None:
        self.depth -= 1


class _Operators(TorchDispatchMode):
    def __init__(self, syncs: Syncs) -> None:
        super().__init__()
        self.syncs = syncs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        by_mask = name == "index" and any(isinstance(i, Tensor) and i.dtype is torch.bool for i in args[1])
        if name in _READS or by_mask or "c10d" in func.namespace:
            self.syncs.add(name)
        return func(*args, **(kwargs or {}))


class _Methods(TorchFunctionMode):
    """These reach no operator when the tensor is already on the host."""

    def __init__(self, syncs: Syncs) -> None:
        super().__init__()
        self.syncs = syncs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu):
            self.syncs.add(func.__name__)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watch(networks: Sequence[nn.Module]) -> Iterator[Syncs]:
    syncs = Syncs()
    with contextlib.ExitStack() as stack:
        for module in {
            stage for network in networks for stage in stages_of(network) if isinstance(stage, nn.Module)
        }:
            stack.enter_context(module.register_forward_pre_hook(syncs.enter))
            stack.enter_context(module.register_forward_hook(syncs.leave, always_call=True))
        with _Methods(syncs), _Operators(syncs):
            yield syncs
