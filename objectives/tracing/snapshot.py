"""Saves what a step changes, so that a replay can be tried and taken back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from objectives._utils.devices import random_states, set_random_states
from objectives.tracing.recording import Recording


class Snapshot:
    """The present content of the memory that a recorded step writes, its gradients, and the random state."""

    def __init__(self, recording: Recording) -> None:
        self._wholes = [tensor.new_empty(0).set_(storage) for storage, tensor in recording.written.items()]
        constants = recording.constants.values()
        self._devices = {value.device for value in constants if isinstance(value, Tensor)}
        self._generators = {
            value: value.get_state() for value in constants if isinstance(value, torch.Generator)
        }
        self._contents = [whole.clone() for whole in self._wholes]
        self._gradients = [(parameter, parameter.grad) for parameter in recording.parameters.values()]
        self._random = random_states(self._devices)

    def restore(self) -> None:
        for whole, content in zip(self._wholes, self._contents, strict=True):
            whole.copy_(content)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for generator, state in self._generators.items():
            generator.set_state(state)
        set_random_states(self._random)

    def matches_present(self) -> bool:
        now = [
            *self._wholes,
            *random_states(self._devices).values(),
            *(g.get_state() for g in self._generators),
        ]
        return all_close(now, [*self._contents, *self._random.values(), *self._generators.values()])


def all_close(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Compare the tensors up to rounding, since some of a GPU's kernels add in no fixed order."""
    return all(
        (one.shape, one.dtype) == (other.shape, other.dtype)
        and torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        for one, other in zip(found, expected, strict=True)
        if isinstance(other, Tensor)
    )
