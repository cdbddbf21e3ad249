"""The collectives that the library uses. A process group of `None` means this process alone."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Group = dist.ProcessGroup | None


def world_size(group: Group) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def sum_over(x: Tensor, group: Group) -> Tensor:
    if group is None:
        return x
    total = _sendable(x, group).clone()
    dist.all_reduce(total, group=group)
    return total.to(x.device)


def stack_over(x: Tensor, group: Group) -> Tensor:
    """Every rank's `x`, which must have one shape, along a new first dimension."""
    if group is None:
        return x.unsqueeze(0)
    mine = _sendable(x, group)
    parts = [torch.empty_like(mine) for _ in range(world_size(group))]
    dist.all_gather(parts, mine, group=group)
    return torch.stack(parts).to(x.device)


def list_over(item: T, group: Group) -> list[T]:
    """Every rank's `item`, of any size."""
    items = [item] * world_size(group)
    if group is not None:
        dist.all_gather_object(items, item, group=group)
    return items


def _sendable(x: Tensor, group: Group) -> Tensor:
    """`x` on a kind of device that the group serves. It lists them as "cpu:gloo,cuda:nccl"."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return (x if x.device.type in served else x.to("cpu" if "cpu" in served else served[0])).contiguous()
