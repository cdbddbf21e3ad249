"""The metrics of an epoch, from those of its optimiser steps."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

_BY_PREFIX: dict[str, Callable[[Tensor], Tensor]] = {"num": torch.sum, "max": torch.max, "min": torch.min}


def summarize(steps: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each metric's mean; but the sum of a ``num_*``, and the extreme of a ``max_*`` or ``min_*``."""
    columns = {name: torch.stack([step[name] for step in steps]) for name in sorted(steps[0])}
    return {name: _BY_PREFIX.get(name.partition("_")[0], torch.mean)(x) for name, x in columns.items()}
