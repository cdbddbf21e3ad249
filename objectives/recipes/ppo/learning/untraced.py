"""Takes optimiser steps one by one, where `trace` is off."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from tensordict import TensorDictBase


class Untraced:
    """Has the interface of ``trace(step)``, but calls `step` for every minibatch.

    Attributes:
        seconds: The time of the first step on each shape of minibatch, which is when a loss compiles.
    """

    def __init__(self, step: Callable[[TensorDictBase], Any]) -> None:
        self._step, self._shapes, self.seconds = step, set[Any](), 0.0

    def __call__(self, minibatches: Iterable[TensorDictBase], *, skip_outputs: int = 0) -> list[Any]:
        outputs = []
        for minibatch in minibatches:
            start = time.perf_counter()
            outputs.append(self._step(minibatch))
            if minibatch.shape not in self._shapes:
                self._shapes.add(minibatch.shape)
                self.seconds += time.perf_counter() - start
        return outputs[skip_outputs:]
