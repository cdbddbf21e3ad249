"""The base of the modules that prepare a batch for the loss."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from objectives._utils.checks import check_type
from objectives._utils.keys import Key
from objectives._utils.settings import Settings
from objectives.batch.layout import Layout
from objectives.batch.packing import unpacked
from objectives.batch.view import BatchView


class BatchModule(Settings, TensorDictModuleBase):
    """Reads a batch through a layout, writes into it and returns it, all without gradient."""

    in_keys: list[Key]
    out_keys: list[Key]
    _takes_packed_rows = False

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        check_type("layout", layout, Layout, "Steps(), Agents() or Tokens()")
        self.layout = layout

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """Writes `out_keys` into `batch`, and returns it."""
        with torch.no_grad():
            view = BatchView(batch, self.layout)
            self._write(view if self._takes_packed_rows else unpacked(view, type(self).__name__))
        return batch

    def __setattr__(self, name: str, value: Any) -> None:
        replaces = (
            not name.startswith("_")
            and name not in ("in_keys", "out_keys", "training")
            and hasattr(self, name)
        )
        super().__setattr__(name, value)
        if replaces and hasattr(self, "out_keys"):
            self._declare()

    def _write(self, view: BatchView) -> None:
        raise NotImplementedError

    def _keys(self) -> tuple[list[Key], list[Key]]:
        """What it reads and what it writes, with its settings as they are now."""
        return self.in_keys, self.out_keys

    def _declare(self) -> None:
        reads, writes = self._keys()
        self.in_keys = list(dict.fromkeys(reads))
        self.out_keys = [self._place(key) for key in writes]

    def _place(self, key: Key) -> Key:
        return self.layout.places(key)[0]
