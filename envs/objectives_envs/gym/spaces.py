"""Gymnasium's action spaces as TorchRL specs, and a batch of actions back in the space's own form."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import (
    Binary,
    Bounded,
    BoundedContinuous,
    Categorical,
    Composite,
    MultiCategorical,
    TensorSpec,
    Unbounded,
)

_MAX_INTEGER_CHOICES = 1024


class _PartlyBounded(BoundedContinuous):
    """A spec with some infinite bounds, for which `Bounded.rand` would give NaN."""

    def rand(self, shape: torch.Size | None = None) -> torch.Tensor:
        return torch.randn(*(shape or ()), *self.shape, device=self.device).clamp(*self.space)


def parts_of(space: spaces.Space) -> dict[str, tuple[Any, spaces.Space]] | None:
    """Map the entry name of each part of a Dict or Tuple to its key and space. Other spaces give None."""
    if isinstance(space, spaces.Dict):
        return {str(key): (key, part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return {str(index): (index, part) for index, part in enumerate(space.spaces)}
    return None


def action_spec(space: spaces.Space) -> TensorSpec:
    """The spec of one environment's action. Arrays are flattened, and choices count from 0."""
    match space:
        case spaces.Discrete():
            return Categorical(int(space.n))
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec.ravel().tolist())
        case spaces.MultiBinary():
            return Binary(shape=(spaces.flatdim(space),), dtype=torch.long)
        case spaces.Box() if np.issubdtype(space.dtype, np.floating):
            low, high = (
                torch.tensor(bound.ravel(), dtype=torch.float32) for bound in (space.low, space.high)
            )
            if not (low.isfinite() | high.isfinite()).any():
                return Unbounded(low.shape)
            return (Bounded if (high - low).isfinite().all() else _PartlyBounded)(low, high)
        case spaces.Box() if (space.high.astype(float) - space.low).max() < _MAX_INTEGER_CHOICES:
            return MultiCategorical((space.high.astype(int) - space.low + 1).ravel().tolist())
    if (parts := parts_of(space)) is not None:
        return Composite({name: action_spec(part) for name, (_, part) in parts.items()})
    raise ValueError(
        f"The action space {space} is not supported. Use Discrete, Box (of floats, or of at most "
        f"{_MAX_INTEGER_CHOICES} integers), MultiDiscrete, MultiBinary, or a Tuple or Dict of those."
    )


def batch_actions(space: Any, batch: Any) -> Any:
    """A batch of `action_spec(space)` as a vector environment takes it. Boxes are clipped to their bounds."""
    if not isinstance(batch, torch.Tensor) and (parts := parts_of(space)) is not None:
        each = {key: batch_actions(part, batch.get(name)) for name, (key, part) in parts.items()}
        return tuple(each.values()) if isinstance(space, spaces.Tuple) else each
    values = batch.numpy(force=True).reshape(len(batch), *space.shape)
    match space:
        case spaces.Discrete() | spaces.MultiDiscrete():
            values = values + space.start
        case spaces.Box() if batch.is_floating_point():
            values = np.minimum(np.maximum(values, space.low), space.high)  # quicker than `clip`
        case spaces.Box():
            values = values + space.low
    return values.astype(space.dtype)


def split_actions(space: Any, actions: Any) -> list[Any]:
    """One action per environment, from what `batch_actions` returned."""
    if isinstance(actions, np.ndarray):
        return actions.tolist() if isinstance(space, spaces.Discrete) else [np.asarray(a) for a in actions]
    keys = range(len(actions)) if isinstance(actions, tuple) else actions
    rows = list(zip(*(split_actions(space[key], actions[key]) for key in keys), strict=True))
    return rows if isinstance(actions, tuple) else [dict(zip(keys, row, strict=True)) for row in rows]


def describe_space(space: spaces.Space, name: str, *, bounds: bool) -> dict[str, str]:
    """Describe each part of `space` by its dotted name, with all that a trained network relies on."""
    if (parts := parts_of(space)) is not None:
        found = [describe_space(part, f"{name}.{inner}", bounds=bounds) for inner, (_, part) in parts.items()]
        return {inner: text for each in found for inner, text in each.items()}
    match space:
        case spaces.Discrete():
            return {name: f"Discrete({space.n}, start={space.start})"}
        case spaces.MultiDiscrete():
            return {name: f"MultiDiscrete({space.nvec.tolist()}, start={space.start.tolist()})"}
        case spaces.Box() if bounds:
            low, high = (", ".join(f"{x:.7g}" for x in bound.flat) for bound in (space.low, space.high))
            return {name: f"Box([{low}], [{high}])"}
    return {name: f"{type(space).__name__} of shape {space.shape}"}
