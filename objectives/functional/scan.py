"""The backward recursion behind every return and advantage."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# On the host, halving pays only for many numbers in long sequences, since strided kernels are slow.
_SHORT, _FEW = 32, 2**14


def discounted_sum(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] · y[t + 1] along the last dimension, with y = 0 past the end.

    A decay of 0 is a wall: not even NaN gets through it.
    """
    return discounted_sum_(x.clone(), decay.clone())


def discounted_sum_(x: Tensor, decay: Tensor) -> Tensor:
    """`discounted_sum`, which may write over both of its arguments."""
    decay = decay if decay.shape == x.shape else decay.expand_as(x)
    # Guarding the walls costs more than the sum itself, and on the host it is free to see if there is need.
    if not x.is_cpu or torch.compiler.is_compiling() or not x.numel() or not math.isfinite(x.sum().item()):
        return _scan(x, decay[..., :-1], _add_guarded)
    decay = decay.contiguous()
    decay.select(-1, -1).zero_()  # with a wall behind each, the rows are one sequence
    y = _scan(x.reshape(-1), decay.view(-1)[:-1], Tensor.addcmul_, x.shape[-1]).view(x.shape)
    return y if x.is_contiguous() else x.copy_(y)


def _scan(
    y: Tensor, links: Tensor, add: Callable[[Tensor, Tensor, Tensor], object], reach: int | None = None
) -> Tensor:
    """In log T rounds and linear work: fold each odd step into the even one before it, solve that
    sequence of half the length, and fill in the odd steps from it (Brent and Kung, 1982).

    `links` are the decays between the steps. Of a flat, finite `y`, at most `reach` steps lie between walls.
    """
    length = y.shape[-1]
    if reach is not None and (reach <= _SHORT or length <= _FEW):
        return _double(y, links, reach)
    if length < 2:
        return y
    even, odd, even_links, odd_links = y[..., ::2], y[..., 1::2], links[..., ::2], links[..., 1::2]
    if length % 2:  # the last step has no partner
        add(even[..., :-1], even_links, odd)
    else:  # the last odd step is complete
        add(even, even_links, odd)
        odd, even_links = odd[..., :-1], even_links[..., :-1]
    solved = _scan(even, even_links * odd_links, add, reach and (reach + 1) // 2)
    if solved is not even:
        even.copy_(solved)
    add(odd, odd_links, solved[..., 1:])
    return y


def _double(y: Tensor, links: Tensor, reach: int) -> Tensor:
    """More work in dense kernels: each round doubles how far a step has summed (Hillis and Steele, 1986)."""
    spans = [2**power for power in range((reach - 1).bit_length())]
    tail = y.new_zeros(sum(spans))  # each round uses up its span
    y, links = torch.cat([y, tail]), torch.cat([links, tail])
    for span in spans:
        y = torch.addcmul(y[:-span], links, y[span:])
        if 2 * span < reach:
            links = links[: -2 * span] * links[span:-span]
    return y


def _add_guarded(y: Tensor, decay: Tensor, later: Tensor) -> None:
    y += torch.where(decay == 0, 0, decay * later)


def shift_left(x: Tensor, fill: float, dim: int = -1) -> Tensor:
    """At each position the next one's value, and `fill` at the last."""
    last = torch.full_like(x.narrow(dim, 0, 1), fill)
    return torch.cat([x.narrow(dim, 1, x.shape[dim] - 1), last], dim)


def changes_next(x: Tensor, dim: int) -> Tensor:
    """Where the next position holds another value. The first one counts as next to the last."""
    return x != x.roll(-1, dim)
