"""A second kind of device for machines without a GPU: "standin:0" and "standin:1".

Like CUDA, it refuses mixed devices and `.numpy()`, has generators of its own, and has collectives that take
no host tensor. It cannot show what depends on real kernels, streams or CUDA graphs. Once registered it is
the process's accelerator, so its tests run apart from the others.
"""

import contextlib
import os
from pathlib import Path

import ninja
import torch
from torch.utils import cpp_extension
from torchrl.collectors import Collector

from tests.device.standin import collectives, kernels, runtime

NAME = "standin"


def register():
    """The first call on a machine compiles the backend, which needs a C++ compiler."""
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
    source = str(Path(__file__).with_name("backend.cpp"))
    cpp_extension.load(
        f"{NAME}_{torch.__version__.replace('.', '_').partition('+')[0]}",
        [source],
        extra_cflags=["-O1"],
        is_python_module=False,
    )
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, runtime)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    kernels.register()
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # the flight recorder fails on a process group written in Python
    torch.distributed.Backend.register_backend("standin_ccl", collectives.DeviceOnly, devices=[NAME])
    Collector._get_sync_fn = lambda *_: lambda: None  # as on CUDA. It refuses devices that it does not know.


@contextlib.contextmanager
def without_float64():
    """As on Apple's MPS."""
    torch.ops.standin.allow_float64(False)
    try:
        yield
    finally:
        torch.ops.standin.allow_float64(True)
