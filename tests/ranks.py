"""Real processes in one group."""

import datetime
import multiprocessing
import os

import torch
import torch.distributed as dist


def on_ranks(work, folder, size=2, backend="gloo", before=None):
    """Calls `work(rank)` in each, and `before(rank)` ahead of joining."""
    # Importing takes far longer than the work, so one server does it for all.
    multiprocessing.set_forkserver_preload(["objectives.recipes.ppo", "objectives.lm"])
    arguments = (work, folder / "store", size, backend, before)
    torch.multiprocessing.start_processes(_join, arguments, nprocs=size, start_method="forkserver")


def _join(rank, work, store, size, backend, before):
    if os.path.exists("/sys/class/net/lo"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if before is not None:
        before(rank)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=120), size, rank)
    work(rank)
    dist.destroy_process_group()
