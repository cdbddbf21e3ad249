"""The output of a whole batch, from those of its parts."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase

from objectives._utils.distributed import Group, stack_over
from objectives.batch.metrics import KINDS, Metric

CARRIED = "_part:"
"""Begins the keys of the statistics that an output carries: `_part:<kind of metric>:<name>`."""


def merge(outs: Sequence[TensorDictBase], group: Group) -> TensorDictBase:
    """The output that the whole batch would have given, without gradient."""
    carried = [sorted(key for key in out.keys() if key.startswith(CARRIED)) for out in outs]  # noqa: SIM118
    if not carried or not carried[0] or any(keys != carried[0] for keys in carried):
        raise ValueError(
            "merge needs one or more outputs of this loss, each from a call with totals: "
            "loss(part, totals=loss.count(batch))."
        )
    keys = carried[0]
    sizes = [len(outs[0][key]) for key in keys]
    rows = torch.stack([torch.cat([out[key] for key in keys]) for out in outs])
    # Ranks may hold different numbers of parts, so each sends one row.
    mine = torch.cat([_kind(key).combine(part) for key, part in zip(keys, rows.split(sizes, 1), strict=True)])
    merged = {}
    for key, part in zip(keys, stack_over(mine, group).split(sizes, 1), strict=True):
        merged[key.split(":", 2)[2]] = _kind(key).result(list(_kind(key).combine(part)))
    return TensorDict(merged, batch_size=())


def _kind(key: str) -> type[Metric]:
    return KINDS[key.split(":")[1]]
