"""TorchRL's masks, laid over tensors of any shape."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, join, path
from objectives._utils.numerics import align
from objectives.batch.metrics import Mean, Metric, moments
from objectives.batch.selection import Selection, at_least_one


def fitted(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` over the leading dimensions of `x`. What several decisions share counts if any of them does."""
    mask = mask.bool()
    while mask.shape != x.shape[: mask.ndim] or (mask.ndim > 1 and mask.shape[-1] == 1):
        mask = mask.any(-1)
    return mask


class Masks:
    """Those of the masks under `keys` that a batch holds."""

    def __init__(self, batch: TensorDictBase, keys: Iterable[Key]) -> None:
        self.found = {key: mask for key in keys if (mask := batch.get(key, None)) is not None}

    def rows(self, x: Tensor) -> Tensor | None:
        """Where `x` counts, over no more of its dimensions than the masks tell apart."""
        masks = sorted((fitted(mask, x) for mask in self.found.values()), key=lambda mask: -mask.ndim)
        for mask in masks[1:]:
            masks[0] = masks[0] & align(mask, masks[0])
        return masks[0] if masks else None

    def over(self, x: Tensor) -> Selection:
        """The elements of `x` that count."""
        rows = self.rows(x)
        return Selection(None if rows is None else align(rows, x), x.shape)

    def fill(self, x: Tensor, other: Tensor | bool = False) -> Tensor:
        """`x`, with `other` wherever it does not count. A bool stands for 0 or 1 of any dtype."""
        rows = self.rows(x)
        return x if rows is None else torch.where(align(rows, x), x, other)

    def guard(self, parameter: Tensor) -> Tensor:
        """A distribution's parameter, from which no NaN comes back where it does not count."""
        if parameter.dtype is torch.bool:  # a padded action mask allows nothing
            return self.fill(parameter, True)
        return self.over(parameter).guard(parameter)

    def make_finite(self, batch: TensorDictBase) -> None:
        """Finite entries stay, because steps that count may depend on them."""
        for key, entry in list(batch.items(True, True)) if self.found else ():
            if isinstance(entry, Tensor) and entry.is_floating_point():
                batch.set(key, self.fill(entry, entry.nan_to_num(0.0, 0.0, 0.0)))

    def measure(self, metric: Metric) -> Tensor:
        """The metric's scalar, over what counts."""
        values, valid = metric.values, self.over(metric.values)
        with torch.no_grad():
            if isinstance(metric, Mean):
                return metric.result(moments({"": metric}, valid, values.dtype)[""])
            return metric.result([metric.measure(values, valid)])

    def mean(self, x: Tensor) -> Tensor:
        valid = self.over(x)
        return valid.sum(x.detach()) / at_least_one(valid.count())


def agent_group(batch: TensorDictBase, actions: list[Key]) -> Key | None:
    """The sub-TensorDict around all the actions, if it has a dimension of agents."""
    names = path(actions[0])
    for depth in range(1, len(names)):
        group = batch.get(names[:depth], None)
        if group is not None and group.ndim > batch.ndim:
            return join(names[:depth]) if all(path(key)[:depth] == names[:depth] for key in actions) else None
    return None
