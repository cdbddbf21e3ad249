"""The matrix products of a model's head and of its backward pass, one slice of the vocabulary at a time."""

import torch
from torch import Tensor

_BFLOAT16_UNITS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is ARM's
_FLOAT16_PEAK = 2.0**14


def product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The half precision of autocast or of both inputs where the device gains by it, or float32 or wider."""
    device = weight.device.type
    wide = torch.promote_types(torch.promote_types(hidden.dtype, weight.dtype), torch.float32)
    own = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(device):
        cast = torch.get_autocast_dtype(device)
        own = cast if weight.dtype in (cast, torch.float32) else own
    if wide is not torch.float32:
        return wide
    if own is torch.bfloat16 and (device != "cpu" or has_bfloat16_units()):
        return own
    # Rounded to float16, a sum may overflow.
    return own if own is torch.float16 and _has_wide_results(weight.device, own) else wide


def has_bfloat16_units() -> bool:
    """Whether this processor multiplies faster in bfloat16 than in float32."""
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(has_kernels) and any(map(torch.cpu.get_capabilities().get, _BFLOAT16_UNITS))


def columns_in(part: slice, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's column in a slice of the logits, and whether it lies in that slice at all."""
    inside = ids.clamp(part.start, part.stop - 1)
    return inside - part.start, inside == ids


class Products:
    """`hidden @ weight.T` in the dtype of `hidden`, which is float32 or wider."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self.hidden, self.weight = hidden, weight

    def logits(self, part: slice) -> Tensor:
        return self.hidden @ self.weight[part].to(self.hidden.dtype).T

    def backward(self, part: slice, d_logits: Tensor, d_hidden: Tensor, d_weight: Tensor | None) -> None:
        """Add to `d_hidden`, and write a slice of `d_weight`. It may overwrite `d_logits`."""
        d_hidden.addmm_(d_logits, self.weight[part].to(self.hidden.dtype))
        if d_weight is not None:
            d_weight[part] = d_logits.T @ self.hidden

    def finish(self, d_hidden: Tensor, d_weight: Tensor | None) -> None:
        """Call after the last slice's `backward`."""


class HalfProducts(Products):
    """Multiplies in half precision, and gives float32.

    Most of the rounding error would come from the column of each row's `chosen` token, `[N, 1]`. That one
    is computed in float32, and takes its place among the others, so no log-prob rises above 0.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, chosen: Tensor) -> None:
        super().__init__(hidden, weight)
        self._is_wide, self._chosen = _has_wide_results(hidden.device, hidden.dtype), chosen
        self._chosen_logit = weight[chosen[:, 0]].float().mul_(hidden).sum(1, keepdim=True)
        self._d_chosen = torch.zeros_like(self._chosen_logit)

    def logits(self, part: slice) -> Tensor:
        logits = self._multiply(self.hidden, self.weight[part].T).float()
        self._exchange_chosen(part, logits, self._chosen_logit)
        return logits

    def backward(self, part: slice, d_logits: Tensor, d_hidden: Tensor, d_weight: Tensor | None) -> None:
        self._d_chosen += self._exchange_chosen(part, d_logits, 0.0)
        unit = None
        if self.hidden.dtype is torch.float16 and len(d_logits):  # most of a gradient lies below its range
            unit = (d_logits.abs().amax() / _FLOAT16_PEAK).clamp(min=torch.finfo(torch.float32).tiny)
            d_logits /= unit
        d_logits = d_logits.to(self.hidden.dtype)
        d_hidden += self._multiply(d_logits, self.weight[part], unit)
        if d_weight is not None:
            d_weight[part] = self._multiply(d_logits.T, self.hidden, unit)

    def finish(self, d_hidden: Tensor, d_weight: Tensor | None) -> None:
        d_hidden.addcmul_(self._d_chosen, self.weight[self._chosen[:, 0]])
        if d_weight is not None:
            ids, places = self._chosen[:, 0].unique(return_inverse=True)
            rows = d_weight[ids].float().index_add_(0, places, self._d_chosen * self.hidden)
            d_weight[ids] = rows.to(d_weight.dtype)

    def _multiply(self, left: Tensor, right: Tensor, unit: Tensor | None = None) -> Tensor:
        right = right.to(left.dtype)  # under autocast, a slice of float32 weights
        product = torch.mm(left, right, out_dtype=torch.float32) if self._is_wide else left @ right
        return product if unit is None else product.mul_(unit)

    def _exchange_chosen(self, part: slice, matrix: Tensor, new: Tensor | float) -> Tensor:
        """Put `new` at the chosen tokens that lie in `part`. Returns what stood there, and 0 for the rest."""
        column, inside = columns_in(part, self._chosen)
        old = matrix.gather(1, column)
        matrix.scatter_(1, column, torch.where(inside, new, old))
        return torch.where(inside, old, 0.0)


def products_of(hidden: Tensor, weight: Tensor, chosen: Tensor) -> Products:
    """For `hidden` in the dtype that `product_dtype` gave."""
    return HalfProducts(hidden, weight, chosen) if hidden.itemsize == 2 else Products(hidden, weight)


def _has_wide_results(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has a kernel that hands out its float32 sums unrounded, as CUDA has."""
    if device.type == "cpu":
        return False
    one = torch.ones(1, 1, device=device, dtype=dtype)
    try:
        torch.mm(one, one, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True
