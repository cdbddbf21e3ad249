"""The backward recursion behind every return and advantage."""

from collections.abc import Callable

import torch
from torch import Tensor


def discounted_sum(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] · y[t + 1] along the last dimension, with y = 0 past the end.

    A decay of 0 is a wall: not even NaN gets through it.
    """
    y = x.clone()
    # Guarding the walls costs more than the sum itself, and on the host it is free to see if there is need.
    finite = x.device.type == "cpu" and not torch.compiler.is_compiling() and bool(x.sum().isfinite())
    _scan(y, decay.expand_as(x).clone(), Tensor.addcmul_ if finite else _add_guarded)
    return y


def _scan(y: Tensor, decay: Tensor, add: Callable[[Tensor, Tensor, Tensor], object]) -> None:
    """In place, in log T rounds and linear work: fold each odd step into the even one before it, solve
    that sequence of half the length, and fill in the odd steps from it (Brent and Kung, 1982)."""
    length = y.shape[-1]
    if length < 2:
        return
    left, left_decay, odd_decay = y[..., : length - 1 : 2], decay[..., : length - 1 : 2], decay[..., 1::2]
    add(left, left_decay, y[..., 1::2])
    left_decay.mul_(odd_decay)
    if length % 2:  # the last step has no partner
        _scan(y[..., ::2], decay[..., ::2], add)
    else:
        _scan(left, left_decay, add)
    add(y[..., 1 : length - 1 : 2], decay[..., 1 : length - 1 : 2], y[..., 2::2])


def _add_guarded(y: Tensor, decay: Tensor, later: Tensor) -> None:
    y += torch.where(decay == 0, 0, decay * later)


def shift_left(x: Tensor, fill: float, dim: int = -1) -> Tensor:
    """At each position the next one's value, and `fill` at the last."""
    last = torch.full_like(x.narrow(dim, 0, 1), fill)
    return torch.cat([x.narrow(dim, 1, x.shape[dim] - 1), last], dim)


def changes_next(x: Tensor, dim: int) -> Tensor:
    """Where the next position holds another value. The first one counts as next to the last."""
    return x != x.roll(-1, dim)
