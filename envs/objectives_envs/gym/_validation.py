"""Refusing an observation that numpy would broadcast, round or wrap around into another."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from objectives_envs.gym.spaces import parts_of


class Misfit(ValueError):
    """An observation does not fit its space."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))  # numpy prints bounds on several lines


class Numbers:
    """Gives an observation of a Box or a discrete space as an array. A Box's bounds are not enforced."""

    def __init__(self, space: Any, name: str) -> None:
        self._space, self._name = space, name
        self._shape, self._dtype = space.shape, space.dtype
        self._is_float = np.issubdtype(space.dtype, np.floating)
        self._range = _range_of(space)
        self._flatten = functools.partial(spaces.flatten.dispatch(type(space)), space)

    def array(self, observation: Any) -> np.ndarray:
        try:
            values = np.asarray(observation, self._dtype if self._is_float else None)
        except (TypeError, ValueError) as error:
            raise self._misfit(f"is a {type(observation).__name__} that is no array of numbers") from error
        if values.shape != self._shape:
            if values.size != math.prod(self._shape):
                raise self._misfit(f"has the shape {values.shape}")
            values = values.reshape(self._shape)
        return values if self._is_float else self._whole(values)

    def flat(self, observation: Any) -> np.ndarray:
        return self.array(observation).ravel()

    def one_hot(self, observation: Any) -> Any:
        is_choice = not self._shape and isinstance(
            observation, (int, np.integer)
        )  # far quicker than an array
        fits = is_choice and self._range is not None and self._range[0] <= observation <= self._range[1]
        return self._flatten(observation if fits else self.array(observation))

    def _whole(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind not in "biuf":
            raise self._misfit(f"holds {values.ravel().tolist()[0]!r}")
        cast = values
        if values.dtype != self._dtype:
            with np.errstate(invalid="ignore"):
                cast = values.astype(self._dtype)
            self._refuse(values, cast != values)
        if self._range is not None:
            self._refuse(values, (cast < self._range[0]) | (cast > self._range[1]))
        return cast

    def _refuse(self, values: np.ndarray, bad: np.ndarray) -> None:
        if np.count_nonzero(bad):
            raise self._misfit(f"holds {values[bad][0]}")

    def _misfit(self, problem: str) -> Misfit:
        return Misfit(f'"{self._name}" {problem}, which does not fit its space {self._space}.')


def _range_of(space: spaces.Space) -> tuple[Any, Any] | None:
    match space:
        case spaces.Discrete():
            return space.start, space.start + (space.n - 1)
        case spaces.MultiDiscrete():
            return space.start, space.start + (space.nvec - 1)
        case spaces.MultiBinary():
            return 0, 1
    return None


def part_of(observation: Any, key: Any, name: str) -> Any:
    """The part `key` of the Dict's or Tuple's observation `name`."""
    try:
        return observation[key]
    except (LookupError, TypeError) as error:
        found = list(observation) if isinstance(observation, Mapping) else f"a {type(observation).__name__}"
        raise Misfit(f'"{name}" lacks the part {key!r} of its space. It came as {found}.') from error


def flattener(space: spaces.Space, name: str) -> Callable[[Any], Any]:
    """Gymnasium's ``flatten``, for observations that fit."""
    if (parts := parts_of(space)) is not None:
        each = {key: flattener(part, f"{name}.{inner}") for inner, (key, part) in parts.items()}
        return functools.partial(_side_by_side, each, name)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        numbers = Numbers(space, name)
        return numbers.array if len(space.shape) == 1 else numbers.flat
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Numbers(space, name).one_hot
    return functools.partial(spaces.flatten, space)


def _side_by_side(parts: dict[Any, Callable[[Any], Any]], name: str, observation: Any) -> np.ndarray:
    return np.concatenate([flatten(part_of(observation, key, name)) for key, flatten in parts.items()])
