"""Finds a batched simulator that takes a reset of some copies for one of all."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor


class ResetCheck:
    """Compares the simulator's own arrays around the first reset of only some copies.

    Its observations cannot tell: they may be noisy, or placeholders for the copies that go on.

    Args:
        flags: Where the simulator is told which copies to reset, for the message.
    """

    def __init__(self, simulator: Any, shape: tuple[int, ...], flags: str) -> None:
        self._simulator, self._shape, self._flags = simulator, tuple(shape), flags
        self._ended: list[bool] = []
        self._before: dict[str, Any] = {}

    def before(self, ended: Any) -> None:
        """Call with a flag for each copy, just before those copies are reset."""
        if not self._ended and not all(rows := ended.reshape(-1).tolist()):
            self._ended, self._before = rows, copy.deepcopy(self._arrays())

    def after(self) -> None:
        """Refuse a reset that has changed a running copy, and shows no sign of having spared one."""
        before, self._before = self._before, {}
        now, harmed, has_spared = self._arrays() if before else {}, [], False
        for name, old in before.items():
            if name in now and now[name].shape == old.shape:
                differs = (now[name] != old) & (old == old)  # a NaN differs from itself
                changed = differs.reshape(len(self._ended), -1).any(1).tolist()
                if any(row and not ended for row, ended in zip(changed, self._ended, strict=True)):
                    harmed.append(name)
                else:
                    has_spared |= any(changed)
        if harmed and not has_spared:
            raise ValueError(
                f"{type(self._simulator).__name__} was told to reset only the copies that had ended, but "
                f"changed the others' {harmed[0]!r} too. Reset only those for which {self._flags} is true."
            )

    def _arrays(self) -> dict[str, Any]:
        """Those with numbers for each copy. Flags are left out, as any reset clears just the ended ones'."""
        held, found = dict(vars(self._simulator)), dict[str, Any]()
        if isinstance(self._simulator, torch.nn.Module):
            held |= self._simulator.named_buffers(recurse=False)
        for name, value in held.items():
            if isinstance(value, Tensor) and value.layout is torch.strided and value.dtype is not torch.bool:
                found[name] = value.detach()
            elif isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.number):
                found[name] = value
        rank = len(self._shape)
        return {name: a for name, a in found.items() if a.shape[:rank] == self._shape and 0 not in a.shape}
