"""Handles what differs between devices. It tests what a device can do, and does not go by its name."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's MPS."""
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def precise(value: float | Tensor, device: torch.device | None = None) -> Tensor:
    """`value` on `device`, or else where it is, in the widest float that there is."""
    device = device or torch.as_tensor(value).device
    dtype = widest_float(device)
    if isinstance(value, Tensor) and dtype is torch.float64:
        return value.to(device).to(dtype)  # in this order, since it may come from a device without float64
    return torch.as_tensor(value, dtype=dtype).to(device)


def moved_not_cast(buffer: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """For a module's `_apply`: `buffer` follows `.to(device)`, but stays precise under `.half()`."""
    return precise(buffer, convert(torch.zeros((), device=buffer.device)).device)


def on_host(entries: Mapping[Any, Tensor | None]) -> dict[Any, Any]:
    """Return the tensors as NumPy arrays, with one wait for the device. CPU tensors are not copied."""
    away = {key: entry for key, entry in entries.items() if entry is not None and not entry.is_cpu}
    found = {key: None if x is None or key in away else x.numpy() for key, x in entries.items()}
    if away:
        flat = [entry.reshape(-1).contiguous().view(torch.uint8) for entry in away.values()]
        parts = torch.cat(flat).cpu().split([len(each) for each in flat])
        for (key, entry), part in zip(away.items(), parts, strict=True):
            dtype = torch.empty(0, dtype=entry.dtype, device="cpu").numpy().dtype
            found[key] = np.frombuffer(part.numpy().copy(), dtype).reshape(entry.shape)
    return found


def may_hold_nan(x: Tensor) -> bool:
    """False only where it is cheap to be sure, which is on the host."""
    return x.is_floating_point() and not (x.is_cpu and math.isfinite(x.sum().item()))


def random_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The states of the default generators of the CPU, and of those `devices` that have one."""
    modules = {device: getattr(torch, device.type, None) for device in devices}
    states = {d: own.get_rng_state(d) for d, own in modules.items() if own and hasattr(own, "get_rng_state")}
    return {torch.device("cpu"): torch.get_rng_state(), **states}


def set_random_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
