"""Apply the masks of a TorchRL loss to tensors of any shape."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.internals import lookup
from objectives._utils.keys import Key, show
from objectives._utils.numerics import add_up, align, same_but_for_ones, widen
from objectives.batch.selection import Selection, at_least_one


def fit_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Reduce `mask` to the leading dimensions of `x`. A shared value is valid if any of its users is."""
    mask = mask.bool()
    while mask.shape != x.shape[: mask.ndim] or (mask.ndim > 1 and mask.shape[-1] == 1):
        mask = mask.any(-1)
    return mask


def sum_to_shape(name: Key, x: Any, shape: tuple[int, ...]) -> Tensor:
    """Sum over all heads, and over all dimensions that follow `shape`."""
    if isinstance(x, TensorDictBase):
        return add_up([sum_to_shape(key, leaf, shape) for key, leaf in x.items(True, True)])
    if (x := widen(x)).shape == shape:
        return x
    if x.shape[: len(shape)] != shape and not same_but_for_ones(shape, x.shape):
        raise ValueError(
            f"{show(name)} has shape {list(x.shape)}, which does not begin with {list(shape)}. "
            "Give the advantage and the log-probs the same leading dimensions."
        )
    return x.reshape(shape) if same_but_for_ones(x.shape, shape) else x.reshape(*shape, -1).sum(-1)


class Masks:
    """The masks that a batch holds under `keys`. An element is valid where all of them are true."""

    def __init__(self, batch: TensorDictBase, keys: Iterable[Key]) -> None:
        self.found = {key: mask for key in keys if (mask := lookup(batch, key)) is not None}

    def combined(self, x: Tensor) -> Tensor | None:
        """Return the joint mask over the leading dimensions of `x`, or `None` if there is no mask."""
        if not self.found:
            return None
        masks = sorted((fit_mask(mask, x) for mask in self.found.values()), key=lambda mask: -mask.ndim)
        for mask in masks[1:]:
            masks[0] = masks[0] & align(mask, masks[0])
        return masks[0]

    def selection(self, x: Tensor) -> Selection:
        """Return the valid elements of `x`."""
        rows = self.combined(x)
        return Selection(None if rows is None else align(rows, x), x.shape)

    def fill(self, x: Tensor, other: Tensor | bool = False) -> Tensor:
        """Replace the masked elements of `x` with `other`. A bool stands for 0 or 1 in any dtype."""
        rows = self.combined(x)
        return x if rows is None else torch.where(align(rows, x), x, other)

    def column(self, name: Key, x: Any, shape: tuple[int, ...]) -> Tensor:
        """Return `x` as `[*shape, 1]`: summed over its heads and features, and 0 where it is masked."""
        return self.fill(sum_to_shape(name, x, shape).unsqueeze(-1))

    def guard(self, parameter: Tensor) -> Tensor:
        """Make a distribution's parameter safe, so that masked elements cannot give a NaN gradient."""
        if parameter.dtype is torch.bool:  # a padded action mask allows nothing
            return self.fill(parameter, True)
        return self.selection(parameter).guard(parameter)

    def make_finite(self, batch: TensorDictBase) -> None:
        """Set masked NaNs and infinities to 0. Finite values stay, since valid steps may depend on them."""
        for key, entry in list(batch.items(True, True)) if self.found else ():
            if isinstance(entry, Tensor) and entry.is_floating_point():
                batch.set(key, self.fill(entry, entry.nan_to_num(0.0, 0.0, 0.0)))

    def mean(self, x: Tensor) -> Tensor:
        if not self.found:
            return x.detach().mean()
        valid = self.selection(x)
        return valid.sum(x.detach()) / at_least_one(valid.count())

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the valid elements."""
        mean = self.mean(x)
        centred = x.detach() - mean
        return mean, self.mean(centred * centred)
