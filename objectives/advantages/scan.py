"""The backward recursion behind every return and advantage."""

import torch
from torch import Tensor


def discounted_sum(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] · y[t + 1] along the last dimension, with y = 0 past the end.

    A decay of 0 is a wall: not even NaN gets through it.
    """
    return _by_doubling(x, decay.expand_as(x))


def _by_doubling(x: Tensor, decay: Tensor) -> Tensor:
    """log₂ T rounds, each of which doubles how far every position has summed."""
    total, decay = x.clone(), decay.clone()
    reach = 1
    while reach < x.shape[-1]:
        carried = decay[..., :-reach]
        total[..., :-reach] += torch.where(carried == 0, 0, carried * total[..., reach:])
        decay[..., :-reach] = carried * decay[..., reach:]
        reach *= 2
    return total


def shift_left(x: Tensor, fill: float, dim: int = -1) -> Tensor:
    """At each position the next one's value, and `fill` at the last."""
    last = torch.full_like(x.narrow(dim, 0, 1), fill)
    return torch.cat([x.narrow(dim, 1, x.shape[dim] - 1), last], dim)
