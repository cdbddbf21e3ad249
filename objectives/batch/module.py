"""The base of the modules that prepare a batch for the loss."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from objectives._utils.checks import check_type
from objectives._utils.keys import Key
from objectives.batch.layout import Layout
from objectives.batch.view import BatchView


class BatchModule(TensorDictModuleBase):
    """Reads a batch through a layout, writes into it and returns it, all without gradient."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        check_type("layout", layout, Layout, "Steps(), Agents() or Tokens()")
        self.layout = layout

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        with torch.no_grad():
            self._write(BatchView(batch, self.layout))
        return batch

    def _write(self, view: BatchView) -> None:
        raise NotImplementedError

    def _declare(self, reads: Iterable[Key], writes: Iterable[Key]) -> None:
        self.in_keys = list(dict.fromkeys(reads))
        self.out_keys = [self.layout._places(key)[0] for key in writes]
