"""Small tensor operations that keep results precise and finite."""

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

Scalar = float | Tensor
"""A number, or a 0-dim tensor that its owner changes in place to schedule it."""

Range = Scalar | tuple[Scalar | None, Scalar | None] | None
"""One distance for both sides, or a pair `(below, above)`. `None` is unbounded."""

MAX_LOG_RATIO = 20.0
_WIDE = (torch.float32, torch.float64)


def widen(x: Tensor) -> Tensor:
    """`x` in float32, or as it is when that is float64."""
    return x if x.dtype in _WIDE else x.float()


def wide(value: Scalar) -> Scalar:
    """A setting, before arithmetic with other settings, which would round in its own dtype."""
    return widen(value) if isinstance(value, Tensor) else value


def constant(x: Tensor) -> Tensor:
    return x if x.dtype in _WIDE and not x.requires_grad else widen(x.detach())


def clamp_log_ratio(log_ratio: Tensor) -> Tensor:
    return hardtanh(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)  # a clamp whose backward is one kernel


def like(value: Scalar, model: Tensor) -> Tensor:
    """`value` with the dtype and the device of `model`."""
    if not isinstance(value, Tensor):
        return model.new_full((), value)
    if value.dtype is not model.dtype:
        value = value.to(model.dtype)  # first, since the device may have no float64
    # Adding a host scalar moves it without a copy that waits.
    return value if value.device == model.device else model.new_zeros(()) + value


def bound(x: Tensor, low: Scalar | None, high: Scalar | None) -> Tensor:
    """`clamp`, for bounds that may be missing, or scheduled tensors that live on the host."""
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return x.clamp(None if low is None else like(low, x), None if high is None else like(high, x))
    return x if low is None and high is None else x.clamp(low, high)


def sides(value: Range) -> tuple[Scalar | None, Scalar | None]:
    return (value[0], value[1]) if isinstance(value, (tuple, list)) else (value, value)


def within(x: Tensor, limit: Scalar | None) -> Tensor:
    return x if limit is None else bound(x, -limit, limit)


def outside(x: Tensor, low: Scalar | None, high: Scalar | None) -> Tensor:
    """Where `x` lies beyond a bound. A NaN does not, so that nothing replaces and hides it."""
    return (bound(x, low, high) - x).abs() > 0


def align(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` with trailing 1s, so that it broadcasts over the features of `x`."""
    return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)) if x.ndim > mask.ndim else mask


def same_but_for_ones(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether `shape` is `wanted`, followed by nothing but 1s."""
    return shape == wanted or shape == (*wanted, *(1,) * (len(shape) - len(wanted)))


def add_up(parts: list[Tensor]) -> Tensor:
    total = parts[0]
    for part in parts[1:]:
        total = total + part
    return total
