"""Apply the masks of a TorchRL loss to tensors of any shape."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, join, path
from objectives._utils.numerics import align
from objectives.batch.metrics import Mean, Metric, moments
from objectives.batch.selection import Selection, at_least_one


def fit_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Reduce `mask` to the leading dimensions of `x`. A shared value is valid if any of its users is."""
    mask = mask.bool()
    while mask.shape != x.shape[: mask.ndim] or (mask.ndim > 1 and mask.shape[-1] == 1):
        mask = mask.any(-1)
    return mask


class Masks:
    """The masks that a batch holds under `keys`. An element is valid where all of them are true."""

    def __init__(self, batch: TensorDictBase, keys: Iterable[Key]) -> None:
        self.found = {key: mask for key in keys if (mask := batch.get(key, None)) is not None}

    def combined(self, x: Tensor) -> Tensor | None:
        """Return the joint mask over the leading dimensions of `x`, or `None` if there is no mask."""
        masks = sorted((fit_mask(mask, x) for mask in self.found.values()), key=lambda mask: -mask.ndim)
        for mask in masks[1:]:
            masks[0] = masks[0] & align(mask, masks[0])
        return masks[0] if masks else None

    def selection(self, x: Tensor) -> Selection:
        """Return the valid elements of `x`."""
        rows = self.combined(x)
        return Selection(None if rows is None else align(rows, x), x.shape)

    def fill(self, x: Tensor, other: Tensor | bool = False) -> Tensor:
        """Replace the masked elements of `x` with `other`. A bool stands for 0 or 1 in any dtype."""
        rows = self.combined(x)
        return x if rows is None else torch.where(align(rows, x), x, other)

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

    def measure(self, metric: Metric) -> Tensor:
        """Compute a metric over the valid elements."""
        values, valid = metric.values, self.selection(metric.values)
        with torch.no_grad():
            if isinstance(metric, Mean):
                return metric.result(moments({"": metric}, valid, values.dtype)[""])
            return metric.result([metric.measure(values, valid)])

    def mean(self, x: Tensor) -> Tensor:
        valid = self.selection(x)
        return valid.sum(x.detach()) / at_least_one(valid.count())


def agent_group(batch: TensorDictBase, actions: list[Key]) -> Key | None:
    """Return the key of the sub-TensorDict that holds all actions, if it has a dimension of agents."""
    names = path(actions[0])
    for depth in range(1, len(names)):
        group = batch.get(names[:depth], None)
        if group is not None and group.ndim > batch.ndim:
            return join(names[:depth]) if all(path(key)[:depth] == names[:depth] for key in actions) else None
    return None
