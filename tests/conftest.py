import os

# One thread a process: the suite runs on several workers, and its tensors are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from torchrl.envs import set_exploration_type
from torchrl.modules import set_recurrent_mode


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # These modes are global, and a collector that a test abandons may leave them set.
    with set_exploration_type(None), set_recurrent_mode(None):
        yield
