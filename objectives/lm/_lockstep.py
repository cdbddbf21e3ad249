"""Under FSDP all ranks must call a model equally often, so one that has finished makes empty calls."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from objectives._utils.distributed import sum_over
from objectives.lm._readers import input_device, last_column, run_whole
from objectives.lm._shortcuts import calls_other_ranks


@contextlib.contextmanager
def in_lockstep(model: nn.Module) -> Iterator[None]:
    """Within this context, each rank may call `model` as often as it needs, without gradient."""
    groups = _sharing_groups(model) if calls_other_ranks(model) else []
    if not groups:
        yield
        return

    def any_rank_calls(this_one: bool) -> bool:
        votes = torch.tensor(int(this_one))
        for group in groups:
            votes = sum_over(votes, group)
        return bool(votes)

    def announce(*_: object) -> None:
        any_rank_calls(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
    while any_rank_calls(False):
        run_whole(model, token, last_column(token))


def _sharing_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """The groups of ranks over which weights are split, in the same order on each."""
    groups = (
        weight.device_mesh.get_group(dimension)
        for weight in model.parameters()
        if isinstance(weight, DTensor)
        for dimension, placement in enumerate(weight.placements)
        if not placement.is_replicate()
    )
    return list(dict.fromkeys(groups))
