"""The processes of a run: one, or as many as ``torchrun`` started."""

import contextlib
import inspect
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from objectives._utils.distributed import Group, list_over, rank, stack_over, world_size
from objectives.recipes.run.config import RunConfig, flag
from objectives.recipes.run.errors import Interrupted, RunError
from objectives.recipes.run.functions import code_in, source_of
from objectives.recipes.run.snapshot import digest, on_host
from objectives.recipes.run.watchdog import Watchdog

# The options that may differ between the machines of a run.
_LOCAL = ("out", "device", "sampler_device", "threads", "logger", "progress", "ray_address")


def replicate(loss: nn.Module, group: Group) -> nn.Module:
    """Wrap `loss` in DDP if there are several ranks. Pass `Run.process_group` as `group`."""
    if group is None:
        return loss
    # Buffers are equal on all ranks already, so DDP need not send them. Its option for that was renamed.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(loss, process_group=group, **no_buffers)


class Ranks:
    """This process among the others. `group` is None for a process on its own."""

    def __init__(self) -> None:
        self.group = dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None
        self.rank, self.size = rank(self.group), world_size(self.group)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in the order of the ranks, on every rank."""
        # Unpickled, a tensor would take memory on the device of the rank that sent it.
        return [value] if self.group is None else list_over(on_host(value), self.group)

    def largest(self, *values: int) -> list[int]:
        """The largest of each value over the ranks: how they agree to save or to stop."""
        return stack_over(torch.tensor(values), self.group).amax(0).tolist()

    def require_same(self, values: Mapping[str, Any]) -> None:
        """Refuse to go on if any of `values` differs between the ranks. Its key names it in the message."""
        first, *others = self.gather(values)
        for other, theirs in enumerate(others, 1):
            for name in {**first, **theirs}:
                if first.get(name) != theirs.get(name):
                    raise RunError(
                        f"{name} differs between rank 0 and rank {other} ({first.get(name)!r:.60} and "
                        f"{theirs.get(name)!r:.60}). Give every machine the same command and the same files."
                    )


def comparable(config: RunConfig) -> dict[str, Any]:
    """The options that ranks must share. Each may keep its copy of a file in a place of its own."""

    def without_path(value: Any) -> Any:
        if isinstance(value, list):
            return [without_path(item) for item in value]
        return "a path" if isinstance(value, str) and os.path.isabs(value) else value

    options = config.to_json()
    found = {flag(name): without_path(value) for name, value in options.items() if name not in _LOCAL}
    for option, name in code_in(options):
        source = source_of(name)
        code = [name.rpartition(":")[2], source and source.is_file() and source.read_text("latin-1")]
        found.setdefault(f"the code of {flag(option)}", []).append(digest(code)[:12])
    return found


@contextlib.contextmanager
def joined(device: torch.device, watchdog: Watchdog | None) -> Iterator[Ranks]:
    """Form a process group with the ranks that `watchdog` watches, if there is one."""
    if hasattr(module := torch.get_device_module(device), "set_device"):  # MPS has only one
        module.set_device(device)
    if watchdog is None:
        yield Ranks()
        return
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    backends, addresses = zip(*watchdog.meet("start", (backend, _own_address())), strict=True)
    if len(set(backends)) > 1:
        raise RunError(f"only some ranks have a GPU, so they cannot talk ({backends}). Pass --device.")
    if backend == "gloo" and len(set(addresses)) > 1:
        _require_reachable()
    dist.init_process_group(backend, store=watchdog.store, rank=watchdog.rank, world_size=watchdog.size)
    try:
        yield Ranks()
    except Interrupted:
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()  # not after an error: under NCCL it would wait for the other ranks


def _own_address() -> str | None:
    """The address from which this machine reaches the first one. None stands for loopback."""
    family, *_, first = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(first)  # sends nothing
        address = route.getsockname()[0]
    return None if ipaddress.ip_address(address).is_loopback else address


def _require_reachable() -> None:
    """Gloo listens at the address of the host name, or else on loopback."""
    host, address = socket.gethostname(), "127.0.0.1"
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    if ipaddress.ip_address(address).is_loopback and not os.environ.get("GLOO_SOCKET_IFNAME"):
        raise RunError(
            f'the host name "{host}" leads to {address}, which the other machines cannot reach. Set '
            "GLOO_SOCKET_IFNAME to the interface that joins them, such as eth0, or correct /etc/hosts."
        )
