"""A random stream for one VMAS environment.

VMAS keeps one state for all its environments in a process. On a GPU it draws from the global generator, and
to seed it is to seed that generator too. An evaluation would so restart the streams of training.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


class Stream:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        self._on_host = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed).get_state(),
            random.Random(seed).getstate(),
        ]
        self._on_device = torch.Generator(device).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        from vmas.simulator.environment import Environment

        shared = Environment.vmas_random_state  # its methods hold that very list
        self._on_host, shared[:] = list(shared), self._on_host
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            mine, self._on_device = self._on_device, module.get_rng_state(self._device)
            module.set_rng_state(mine, self._device)
