"""What the tests here need of a device, alike for the stand-in and for CUDA."""

import contextlib
import functools

import torch


@functools.cache
def devices(kind):
    if kind == "standin":
        from tests.device import standin

        standin.register()
    found = [torch.device(kind, index) for index in range(torch.get_device_module(kind).device_count())]
    assert found, f"torch sees no {kind} device"
    return found


@contextlib.contextmanager
def never_waiting(device):
    """Fails on a read of a value, a copy that blocks, or a result whose size depends on the data."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        before = torch.ops.standin.waits()
        yield
        if waits := torch.ops.standin.waits() - before:
            raise RuntimeError(f"called a synchronizing operation {waits} times")


def single(batch):
    """`batch` in float32."""
    return batch.apply(lambda entry: entry.float() if entry.is_floating_point() else entry)
