"""The backward recursion behind every return and advantage."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# On the host, halving pays only for many numbers in long sequences, since strided kernels are slow.
_SHORT, _CACHED = 64, 2**15
_TINY = torch.tensor(1e-30, dtype=torch.float32, device="cpu").numpy()


def discounted_sum(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] · y[t + 1] along the last dimension, with y = 0 past the end.

    A decay of 0 ends the sum, even if a NaN follows it.
    """
    return discounted_sum_(x.clone(), decay.clone())


def discounted_sum_(x: Tensor, decay: Tensor) -> Tensor:
    """`discounted_sum`, which may write over both of its arguments."""
    decay = decay if decay.shape == x.shape else decay.expand_as(x)
    # Stopping NaN at the decays of 0 costs more than the sum, so on the host we first see if there is any.
    are_arrays = _is_an_array(x) and _is_an_array(decay) and _arrays_may_underflow()
    if not (are_arrays and x.numel() and math.isfinite(x.sum().item())):
        _halve(x, decay[..., :-1], _add_guarded)
        return x
    dense = x.contiguous()
    _on_arrays(dense.numpy().reshape(-1), decay.contiguous().numpy().reshape(-1), x.shape[-1])
    return x if dense is x else x.copy_(dense)


def growing_sum(x: Tensor, decay: Tensor) -> Tensor:
    """`discounted_sum_` for decays above 1, step by step: their products overflow before the sum does."""
    steps, decays = x.unbind(-1), decay.expand_as(x).unbind(-1)
    for t in reversed(range(len(steps) - 1)):
        _add_guarded(steps[t], decays[t], steps[t + 1])
    return x


def _is_an_array(x: Tensor) -> bool:
    """Whether NumPy can work on the tensor's memory in its place."""
    is_plain = not torch.compiler.is_compiling() and type(x) is Tensor and not x.requires_grad
    return is_plain and x.is_cpu and x.dtype in (torch.float32, torch.float64)


def _arrays_may_underflow() -> bool:
    """Long products of decays underflow, and `numpy.seterr` can make that an error."""
    try:
        return not _TINY * _TINY
    except FloatingPointError:
        return False


def _on_arrays(y: Any, links: Any, length: int) -> None:
    """Sum rows of `length` that lie end to end. Most calls are slices, which cost far less in NumPy."""
    links[length - 1 :: length] = 0  # now the rows can be summed as one sequence
    if length > _SHORT and len(y) > _CACHED:
        return _halve(y, links[:-1], _add)
    size = _CACHED // length * length
    for start in range(0, len(y), size):
        _double(y[start : start + size], links[start : start + size][:-1], length)


def _halve(y: Any, links: Any, add: Callable[[Any, Any, Any], None]) -> None:
    """In place, in log T rounds and linear work: fold each odd step into the even one before it, solve
    that sequence of half the length, and fill in the odd steps from it (Brent and Kung, 1982).

    `links` are the decays between the steps.
    """
    if y.shape[-1] < 2:
        return
    even, odd, even_links, odd_links = y[..., ::2], y[..., 1::2], links[..., ::2], links[..., 1::2]
    if y.shape[-1] % 2:  # the last step has no partner
        add(even[..., :-1], even_links, odd)
    else:  # the last odd step is complete
        add(even, even_links, odd)
        odd, even_links = odd[..., :-1], even_links[..., :-1]
    _halve(even, even_links * odd_links, add)
    add(odd, odd_links, even[..., 1:])


def _double(y: Any, links: Any, reach: int) -> None:
    """More work in dense kernels: each round doubles how far a step has summed (Hillis and Steele, 1986)."""
    for span in (2**power for power in range((reach - 1).bit_length())):
        _add(y[:-span], links, y[span:])
        if 2 * span < reach:
            links = links[:-span] * links[span:]


def _add(y: Any, decay: Any, later: Any) -> None:
    y += decay * later


def _add_guarded(y: Tensor, decay: Tensor, later: Tensor) -> None:
    y += torch.where(decay == 0, 0, decay * later)


def shift_left(x: Tensor, fill: float, dim: int = -1) -> Tensor:
    """At each position the next one's value, and `fill` at the last."""
    last = torch.full_like(x.narrow(dim, 0, 1), fill)
    return torch.cat([x.narrow(dim, 1, x.shape[dim] - 1), last], dim)
