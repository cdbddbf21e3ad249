"""A shuffled batch, cut into minibatches."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase


class Minibatches(Sequence[TensorDictBase]):
    """Views of `size` steps each. A trace needs only their `leaves`, so a TensorDict is made on demand."""

    def __init__(self, batch: TensorDictBase, size: int) -> None:
        self._batch, self._rows = batch, max(size // batch.shape[1:].numel(), 1)
        self.leaves = list(zip(*(leaf.split(self._rows) for leaf in batch.values(True, True)), strict=True))
        self.shapes = [torch.Size((len(leaves[0]), *batch.shape[1:])) for leaves in self.leaves]

    def __len__(self) -> int:
        return len(self.leaves)

    def __getitem__(self, index: Any) -> Any:
        start = range(len(self))[index] * self._rows
        return self._batch[start : start + self._rows]
