"""The backward recursion behind every return and advantage."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_SHORT = 16  # on the host, a loop over so few steps is faster than halving them


def discounted_sum(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] · y[t + 1] along the last dimension, with y = 0 past the end.

    A decay of 0 is a wall: not even NaN gets through it.
    """
    return discounted_sum_(x.clone(), decay)


def discounted_sum_(x: Tensor, decay: Tensor) -> Tensor:
    """`discounted_sum`, in place."""
    links = decay.expand_as(x)[..., :-1]
    # Guarding the walls costs more than the sum itself, and on the host it is free to see if there is need.
    if x.device.type == "cpu" and not torch.compiler.is_compiling() and math.isfinite(x.sum().item()):
        _scan(x, links, Tensor.addcmul_, _SHORT)
    else:
        _scan(x, links, _add_guarded, 1)
    return x


def _scan(y: Tensor, links: Tensor, add: Callable[[Tensor, Tensor, Tensor], object], short: int) -> None:
    """In place, in log T rounds and linear work: fold each odd step into the even one before it, solve
    that sequence of half the length, and fill in the odd steps from it (Brent and Kung, 1982).

    `links` are the decays between the steps. Up to `short` steps are summed one by one.
    """
    length = y.shape[-1]
    if length <= short:
        steps, decays = y.unbind(-1), links.unbind(-1)
        for t in reversed(range(length - 1)):
            add(steps[t], decays[t], steps[t + 1])
        return
    even, odd, even_links, odd_links = y[..., ::2], y[..., 1::2], links[..., ::2], links[..., 1::2]
    if length % 2:  # the last step has no partner
        add(even[..., :-1], even_links, odd)
    else:  # the last odd step is complete
        add(even, even_links, odd)
        odd, even_links = odd[..., :-1], even_links[..., :-1]
    _scan(even, even_links * odd_links, add, short)
    add(odd, odd_links, even[..., 1:])


def _add_guarded(y: Tensor, decay: Tensor, later: Tensor) -> None:
    y += torch.where(decay == 0, 0, decay * later)


def shift_left(x: Tensor, fill: float, dim: int = -1) -> Tensor:
    """At each position the next one's value, and `fill` at the last."""
    last = torch.full_like(x.narrow(dim, 0, 1), fill)
    return torch.cat([x.narrow(dim, 1, x.shape[dim] - 1), last], dim)


def changes_next(x: Tensor, dim: int) -> Tensor:
    """Where the next position holds another value. The first one counts as next to the last."""
    return x != x.roll(-1, dim)
