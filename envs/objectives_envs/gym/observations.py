"""Gymnasium's observations, gathered into arrays that keep their structure."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Composite, TensorSpec, Unbounded

from objectives_envs.gym._validation import Misfit, Numbers, flattener, part_of
from objectives_envs.gym.spaces import parts_of


class _Vectors:
    """Any space as one float32 vector, in which a choice is one-hot."""

    _is_plain = False  # whether an observation is already such a vector

    def __init__(self, space: spaces.Space, shape: tuple[int, ...], name: str) -> None:
        self._flatten = flattener(space, name)
        self._is_plain = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
        self._array = np.zeros((*shape, spaces.flatdim(space)), dtype=np.float32)
        self.spec: TensorSpec = Unbounded(self._array.shape)

    def write(self, index: Any, observation: Any) -> None:
        self._array[index] = self._flatten(observation)

    def write_rows(self, rows: Any, batch: Any) -> bool:
        if fits := self._is_plain and isinstance(batch, np.ndarray) and batch.shape == self._array.shape:
            self._array[rows] = batch[rows]
        return fits

    def keep_only(self, paths: list[tuple[str, ...]]) -> None:
        pass

    def clear(self, index: Any) -> None:
        self._array[index] = 0

    def read(self) -> Any:
        return torch.from_numpy(self._array.copy())


class _Arrays(_Vectors):
    """A Box of several dimensions, in its own shape. Bytes and booleans stay one byte each."""

    def __init__(self, space: Any, shape: tuple[int, ...], name: str) -> None:
        self._numbers, self._name = Numbers(space, name), name
        if isinstance(space, spaces.MultiBinary):
            space = spaces.Box(0, 1, space.shape, np.uint8)
        self._shape, dtype = space.shape, np.uint8 if space.dtype in (np.uint8, np.bool_) else np.float32
        self._array = np.zeros((*shape, *space.shape), dtype=dtype)
        low, high = (torch.from_numpy(bound.astype(dtype)) for bound in (space.low, space.high))
        bounded = (high - low).isfinite().all()
        one = Bounded(low, high, dtype=low.dtype) if bounded else Unbounded(space.shape)
        self.spec = one.expand(self._array.shape)

    def write(self, index: Any, observation: Any) -> None:
        if np.shape(observation) != self._shape:  # the order of its axes matters
            raise Misfit(f'"{self._name}" has the shape {np.shape(observation)}, not {self._shape}.')
        self._array[index] = self._numbers.array(observation)


class _Parts:
    """A Dict or a Tuple."""

    def __init__(self, parts: dict[str, tuple[Any, spaces.Space]], shape: tuple[int, ...], name: str) -> None:
        self._name = name
        self._parts = {
            inner: (key, observations_of(part, shape, flatten=False, name=f"{name}.{inner}"))
            for inner, (key, part) in parts.items()
        }
        self.spec: Composite = Composite(
            {name: part.spec for name, (_, part) in self._parts.items()}, shape=shape
        )

    def write(self, index: Any, observation: Any) -> None:
        for key, part in self._parts.values():
            part.write(index, part_of(observation, key, self._name))

    def write_rows(self, rows: Any, batch: Any) -> bool:
        return False

    def keep_only(self, paths: list[tuple[str, ...]]) -> None:
        self._parts = {name: part for name, part in self._parts.items() if any(p[0] == name for p in paths)}
        for name, (_, part) in self._parts.items():
            part.keep_only([path[1:] for path in paths if path[0] == name])

    def clear(self, index: Any) -> None:
        for _, part in self._parts.values():
            part.clear(index)

    def read(self) -> Any:
        return {name: part.read() for name, (_, part) in self._parts.items()}


def observations_of(
    space: spaces.Space, shape: tuple[int, ...], *, flatten: bool, name: str = "observation"
) -> _Vectors | _Parts:
    """Make a store for `shape` observations. It can `write` or `clear` one, and `read` a copy of all."""
    if not space.is_np_flattenable:
        raise ValueError(f"The observation space {space} has no fixed size. Wrap it in one that has.")
    if flatten:
        return _Vectors(space, shape, name)
    if (parts := parts_of(space)) is not None:
        return _Parts(parts, shape, name)
    is_array = isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) > 1
    return (_Arrays if is_array else _Vectors)(space, shape, name)
