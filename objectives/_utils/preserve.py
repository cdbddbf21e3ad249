"""Lets us experiment on a user's modules without changing them."""

import contextlib
from collections.abc import Iterator

from torch import nn

from objectives._utils.devices import random_states, set_random_states


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Put the buffers, the train and eval modes and torch's random state back afterwards."""
    modes = [(part, part.training) for part in module.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    random = random_states({weight.device for weight in module.parameters()})
    try:
        yield
    finally:
        set_random_states(random)
        for part, training in modes:
            part.training = training
        for buffer, before in buffers:
            buffer.data.copy_(before)  # through .data, so that graphs which saved it stay usable
