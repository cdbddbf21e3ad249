"""Copies of a run's state: one to hold in case the next iteration fails, and one to write or send."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class Snapshot:
    """A copy of `state`, but for the weights and moments of the optimisers among `parts`.

    Those may fill the machine, and change only in a step. So they are shared with the run, and the snapshot
    is whole until an optimiser counts another step.
    """

    def __init__(self, state: dict[str, Any], parts: Iterable[Any]) -> None:
        self._optimizers = [
            part for part in parts if isinstance(part, torch.optim.Optimizer) and _steps(part)
        ]
        self._steps = [step.clone() for optimizer in self._optimizers for step in _steps(optimizer)]
        stepped = [[optimizer.state, [*optimizer.state]] for optimizer in self._optimizers]
        places = {_place(tensor) for tensor in _tensors(stepped)}
        uncopied = {id(tensor): tensor for tensor in _tensors(state) if _place(tensor) in places}
        self.state = copy.deepcopy(state, uncopied)

    def is_whole(self) -> bool:
        now = [step for optimizer in self._optimizers for step in _steps(optimizer)]
        return len(now) == len(self._steps) and all(map(torch.equal, now, self._steps))


def on_host(state: Any) -> Any:
    """`state` with its tensors on the CPU, so that it opens on any machine."""
    return copy.deepcopy(state, {id(tensor): tensor.cpu() for tensor in _tensors(state)})


def digest(state: Any) -> str:
    """A hash of `state`, by which ranks compare it."""
    found = hashlib.sha256()
    for leaf in _leaves(state):
        if isinstance(leaf, Tensor):
            found.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
        else:
            found.update(repr(leaf).encode())
    return found.hexdigest()


def _steps(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [torch.as_tensor(state["step"]) for state in optimizer.state.values() if "step" in state]


def _place(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, Tensor))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
