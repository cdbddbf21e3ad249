from collections.abc import Iterator
from importlib.util import find_spec

import pytest

# Collecting a module's doctests imports it, and TRL does not install beside the oldest datasets and pyarrow.
collect_ignore = [] if find_spec("trl") else ["objectives/compat/trl.py"]


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Runs record there which code the user trusts, and a test's code is not the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
