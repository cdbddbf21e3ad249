"""Matrix products with a model's head: in half precision where the device gains by it, summed in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BFLOAT16_UNITS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is ARM's
_FLOAT16_PEAK = 2.0**14


@dataclass(frozen=True)
class Products:
    """Multiplies matrices of the dtype `narrow`, and gives the dtype `wide`.

    Attributes:
        rounds: Whether the kernel rounds its sums to `narrow` at the end, as in the model's own head.
    """

    narrow: torch.dtype
    wide: torch.dtype
    rounds: bool = True

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        if self.narrow is torch.float16 and left.dtype is not torch.float16 and left.numel():
            # Most of a gradient lies below float16's range.
            unit = (left.abs().amax() / _FLOAT16_PEAK).clamp(min=torch.finfo(left.dtype).tiny)
            return self((left / unit).half(), right).mul_(unit)
        left, right = left.to(self.narrow), right.to(self.narrow)
        return (left @ right).to(self.wide) if self.rounds else torch.mm(left, right, out_dtype=self.wide)

    def add_to(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self.narrow is self.wide:
            total.addmm_(left, right.to(self.wide))
        else:
            total.add_(self(left, right))


def products_for(hidden: Tensor, weight: Tensor) -> Products:
    narrow, device = weight.dtype, weight.device
    wide = torch.promote_types(torch.promote_types(hidden.dtype, narrow), torch.float32)
    is_cast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) is narrow
    if narrow.itemsize == 2 and wide is torch.float32 and (hidden.dtype is narrow or is_cast):
        if device.type != "cpu" and _has_wide_results(narrow, device):
            return Products(narrow, wide, rounds=False)
        if narrow is torch.bfloat16 and (device.type != "cpu" or has_bfloat16_units()):
            return Products(narrow, wide)
    return Products(wide, wide)


def has_bfloat16_units() -> bool:
    """Whether this processor multiplies faster in bfloat16 than in float32."""
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return has_kernels and any(map(torch.cpu.get_capabilities().get, _BFLOAT16_UNITS))


def _has_wide_results(dtype: torch.dtype, device: torch.device) -> bool:
    one = torch.ones(1, 1, dtype=dtype, device=device)
    try:
        torch.mm(one, one, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True
