import gc
import os

# One thread a process: the suite runs on several workers, and its tensors are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from torchrl.envs import set_exploration_type
from torchrl.modules import set_recurrent_mode

gc.set_threshold(100_000)  # importing and tracing make millions of objects that stay


def pytest_addoption(parser):
    parser.addoption("--device", choices=["standin", "cuda"], help="what tests/device runs on")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "device" and not config.getoption("--device")) or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On an older TorchRL, GAE refuses a critic with one of its recurrent modules. That skips the test."""
    try:
        return (yield)
    except ValueError as error:
        if "wrote no next state" in str(error):
            pytest.importorskip("objectives.compat.torchrl", exc_type=ImportError)
        raise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # These modes are global, and a collector that a test abandons may leave them set.
    with set_exploration_type(None), set_recurrent_mode(None):
        yield
