"""Standardising advantages."""

import torch
from torch import Tensor

from objectives._utils.distributed import Group, sum_over
from objectives._utils.keys import Key
from objectives._utils.numerics import same_but_for_ones
from objectives.advantages.module import BatchModule
from objectives.batch.layout import Layout, Steps
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView


class Whiten(BatchModule):
    """(x - mean) / sqrt(unbiased variance + 1e-8) of `advantage`, over the unmasked decisions.

    Under `Agents` each agent has its own mean and variance. One value, or equal values, give 0.

    Args:
        layout: Where things are.
        process_group: The ranks whose batches share the mean and variance.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> o.Whiten()(TensorDict(advantage=[1.0, 3.0, 5.0], batch_size=[3]))["advantage"]
        tensor([-1.,  0.,  1.])
    """

    _takes_packed_rows = True

    def __init__(self, *, layout: Layout = Steps(), process_group: Group = None) -> None:
        super().__init__(layout)
        self.process_group = process_group
        self._declare()

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return [self.layout.advantage], [self.layout.advantage]

    def _write(self, view: BatchView) -> None:
        key, valid = self.layout.advantage, view.decisions()
        stored, per_agent = view.tensor(key), self.layout.per_agent
        dims = tuple(range(len(view.shape) - per_agent))
        white = whiten(view.number(key), valid, dims, self.process_group)
        if same_but_for_ones(stored.shape, view.shape):
            view.write(key, valid.blank(white).reshape(stored.shape))
        elif per_agent:
            view.write(key, valid.blank(white).unsqueeze(-1))
        else:  # one advantage for a whole row stays one
            view.write(key, valid.of_sequences().blank(white).reshape(stored.shape))


def whiten(x: Tensor, valid: Selection, dims: tuple[int, ...], group: Group) -> Tensor:
    """`x` less its mean, over its deviation, both taken along `dims` of the valid decisions."""

    def totals(*parts: Tensor) -> Tensor:
        return sum_over(torch.stack([valid.blank(part).sum(dims, keepdim=True) for part in parts]), group)

    count, total = totals(torch.ones_like(x), x)
    count = count.clamp_min(1)
    # A second pass takes out the first mean's rounding error, which would be all that equal values leave.
    centred = x - total / count
    rest, squares = totals(centred, centred * centred)
    variance = (squares - rest * rest / count).clamp_min(0) / (count - 1).clamp_min(1)
    return (x - (total / count + rest / count)) / (variance + 1e-8).sqrt()
