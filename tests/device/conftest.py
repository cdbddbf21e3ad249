import pytest

from tests.device import tools
from tests.recipes.grpo.conftest import tiny as tiny
from tests.recipes.grpo.conftest import train as train
from tests.recipes.ppo.conftest import without_curves as without_curves


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """The last of its kind, so that what goes to the default device by mistake is found out."""
    kind = request.config.getoption("--device")
    if kind is None:
        pytest.exit("Name a device: --device standin, or --device cuda.", returncode=4)
    return tools.devices(kind)[-1]


@pytest.fixture
def on_standin(device):
    if device.type != "standin":
        pytest.skip("needs the stand-in device")


@pytest.fixture
def on_cuda(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture
def without_float64(on_standin):
    from tests.device import standin

    with standin.without_float64():
        yield
