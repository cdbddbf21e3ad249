"""The processes of a run: one, or as many as ``torchrun`` started."""

import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from objectives._utils.distributed import Group, list_over, rank, stack_over, world_size
from objectives.recipes.run.errors import RunError, first_line
from objectives.recipes.run.snapshot import on_host


def choose_device(name: str) -> torch.device:
    """The device that ``--device`` names. Under ``torchrun``, a plain "cuda" is this process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    own = f"{name}:{os.environ.get('LOCAL_RANK', 0)}" if name != "cpu" and name.isidentifier() else name
    try:
        torch.zeros((), device=own).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).partition(". ")[0]
        raise RunError(f"--device {name} cannot be used: {reason}. Try --device cpu.") from error
    device = torch.device(own)
    return torch.device("cpu") if device.type == "cpu" else device  # a collector would copy for "cpu:0"


def replicate(loss: nn.Module, group: Group) -> nn.Module:
    """`loss`, wrapped in DDP if there are several ranks."""
    if group is None:
        return loss
    # Buffers are equal on all ranks already, so DDP need not send them. Its option for that was renamed.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(loss, process_group=group, **no_buffers)


class Ranks:
    """Joins the other processes, if there are any. `group` is None for a process on its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if hasattr(module := torch.get_device_module(device), "set_device"):  # MPS has only one
            module.set_device(device)
        self._joined = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if self._joined:
            dist.init_process_group(dist.Backend.default_device_backend_map.get(device.type, "gloo"))
        self.group = dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None
        self.rank, self.size = rank(self.group), world_size(self.group)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in the order of the ranks, on every rank."""
        # Unpickled, a tensor would take memory on the device of the rank that sent it.
        return [value] if self.group is None else list_over(on_host(value), self.group)

    def largest(self, *values: int) -> list[int]:
        """The largest of each value over the ranks: how they agree to save or to stop."""
        return stack_over(torch.tensor(values), self.group).amax(0).tolist()

    def lost_contact(self, error: BaseException | None) -> bool:
        """Whether `error` is what a collective raises when another rank has gone."""
        from_gloo = isinstance(error, RuntimeError) and ("gloo" in str(error) or "by peer" in str(error))
        return self.group is not None and (from_gloo or isinstance(error, dist.DistError))

    def leave(self) -> None:
        """Close the process group, if this object opened it."""
        if self._joined:
            dist.destroy_process_group()
