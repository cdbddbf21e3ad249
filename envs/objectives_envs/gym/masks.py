"""Action masks, from the forms in which environments give them to one boolean array for each head."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Binary, Categorical, Composite, MultiCategorical

from objectives_envs.gym.spaces import action_spec, parts_of


def mask_in(observation: Any, info: Any) -> Any:
    """The ``action_mask`` of the observation, or else of the info, or else None."""
    for source in (observation, info):
        if isinstance(source, Mapping) and source.get("action_mask") is not None:
            return source["action_mask"]
    return None


def options_of(space: spaces.Space) -> dict[tuple[str, ...], np.ndarray]:
    """For each discrete part of `space`, flag the options that exist, as ``[*choices, most options]``."""
    if (parts := parts_of(space)) is not None:
        found = {name: options_of(part) for name, (_, part) in parts.items()}
        return {(name, *path): each for name, inner in found.items() for path, each in inner.items()}
    spec = action_spec(space)
    if not isinstance(spec, Categorical):
        return {}
    counts = np.asarray(
        spec.nvec if isinstance(spec, MultiCategorical) else 2 if isinstance(spec, Binary) else spec.n
    )
    return {(): np.arange(counts.max()) < np.broadcast_to(counts, spec.shape)[..., None]}


class Masks:
    """Holds an array of `shape` masks for the action space `space`. True allows an option."""

    def __init__(self, space: spaces.Space, shape: tuple[int, ...]) -> None:
        self._reader, self._dims = _Reader(space), len(shape)
        self._exists = options_of(space)
        self._arrays = {
            path: np.broadcast_to(e, (*shape, *e.shape)).copy() for path, e in self._exists.items()
        }
        flags = {
            ("action_mask", *path): Categorical(2, array.shape, dtype=torch.bool)
            for path, array in self._arrays.items()
        }
        self.spec = Composite(flags, shape=shape)["action_mask"]

    def write(self, index: Any, mask: Any) -> None:
        """Store one mask. None allows everything."""
        flat, start = self._reader(mask), 0
        for path, exists in self._exists.items():
            allowed, size = self._arrays[path][index], np.count_nonzero(exists)
            allowed[exists], start = flat[start : start + size], start + size
            if not allowed.any(-1).all():
                where = f" for {'.'.join(path)}" if path else ""
                raise NothingAllowed(
                    f"The action mask allows nothing{where}. Allow one option, such as a no-op."
                )

    def read(self) -> dict[Any, torch.Tensor]:
        return {("action_mask", *path): torch.from_numpy(each.copy()) for path, each in self._arrays.items()}

    def allows(self, entries: TensorDictBase) -> np.ndarray:
        """Where the masks allow all of ``entries["action"]``."""
        found = []
        for path, array in self._arrays.items():
            chosen = np.take_along_axis(array, entries["action", *path].numpy(force=True)[..., None], -1)
            found.append(chosen.reshape(*array.shape[: self._dims], -1).all(-1))
        return np.all(found, 0)


class NothingAllowed(ValueError):
    """A mask forbids every option of a choice."""


class _Reader:
    """Gives one flag for each option of a space's discrete parts, in the space's order."""

    def __init__(self, space: spaces.Space) -> None:
        self._space, self._options = space, options_of(space)
        self._size = sum(map(np.count_nonzero, self._options.values()))
        self._parts = {key: _Reader(part) for key, part in (parts_of(space) or {}).values()}

    def __call__(self, mask: Any) -> np.ndarray:
        if mask is None:
            return np.ones(self._size, dtype=bool)
        if isinstance(self._space, spaces.Tuple) and _is_ragged(mask):
            mask = dict(enumerate(mask))
        if not isinstance(mask, Mapping):
            return self._flags(mask)
        if not mask.keys() <= self._parts.keys():
            raise ValueError(
                f"The action mask has the parts {list(mask)}, but the actions are {self._space}."
            )
        return np.concatenate([part(mask.get(key)) for key, part in self._parts.items()])

    def _flags(self, mask: Any) -> np.ndarray:
        flat = _in_one_row(mask)
        padded = self._options.get(())
        if (
            padded is not None
            and np.shape(flat) != (self._size,)
            and getattr(mask, "shape", ()) == padded.shape
        ):
            flat = flat[padded.ravel()]
        if flat.size != self._size:
            raise ValueError(
                f"The action mask has {flat.size} flags, but {self._space} needs {self._size}: one for each "
                "option of each discrete choice, and so two for a binary one."
            )
        if flat.dtype != bool and not ((flat == 0) | (flat == 1)).all():
            raise ValueError(f"An action mask holds 1 for allowed and 0 for forbidden, but this is {flat}.")
        return flat.astype(bool)


def _in_one_row(mask: Any) -> np.ndarray:
    is_nested = _is_ragged(mask) or (isinstance(mask, np.ndarray) and mask.dtype.kind == "O")
    return np.concatenate([_in_one_row(row) for row in mask]) if is_nested else np.ravel(mask)


def _is_ragged(mask: Any) -> bool:
    """Whether it is a sequence of masks, and not one of flags."""
    return isinstance(mask, tuple | list) and any(row is None or not _is_flag(row) for row in mask)


def _is_flag(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0
