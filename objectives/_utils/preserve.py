"""Experiments on a user's modules that leave no trace."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Put the buffers, the train and eval modes and torch's random state back afterwards."""
    modes = [(part, part.training) for part in module.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    gpus = {weight.device for weight in module.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(devices=list(gpus)):
            yield
    finally:
        for part, training in modes:
            part.training = training
        for buffer, before in buffers:
            buffer.data.copy_(before)  # through .data, so that graphs which saved it stay usable
