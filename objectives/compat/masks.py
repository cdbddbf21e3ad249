"""TorchRL's masks, laid over tensors of any shape."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, join, path
from objectives._utils.numerics import align, widen
from objectives.batch.metrics import Mean, Metric, moments
from objectives.batch.selection import Selection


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

    def fill(self, x: Tensor, other: Tensor | float = 0) -> Tensor:
        """`x`, with `other` wherever it does not count."""
        if not self.found:
            return x
        return torch.where(self.over(x).dense(x.device), x, torch.as_tensor(other).to(x))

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

    @torch.no_grad()
    def measure(self, metric: Metric) -> Tensor:
        """The metric's scalar, over what counts."""
        values = widen(metric.values)
        if isinstance(metric, Mean):
            return metric.result(moments({"": metric}, self.over(values), values.dtype)[""])
        return metric.result([metric.measure(values, self.over(values))])

    def mean(self, x: Tensor) -> Tensor:
        return self.measure(Mean(x))


def agent_group(batch: TensorDictBase, actions: list[Key]) -> Key | None:
    """The sub-TensorDict around all the actions, if it has a dimension of agents."""
    names = path(actions[0])
    for depth in range(1, len(names)):
        group = batch.get(names[:depth], None)
        if group is not None and group.ndim > batch.ndim:
            return join(names[:depth]) if all(path(key)[:depth] == names[:depth] for key in actions) else None
    return None
