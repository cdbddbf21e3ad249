from collections.abc import Iterator
from importlib.util import find_spec

import pytest

# Collecting a module's doctests imports it, and not every set of versions can hold TRL and RLlib.
_NEEDS = {"objectives/compat/trl.py": "trl", "objectives/compat/rllib.py": "ormsgpack"}
collect_ignore = [path for path, package in _NEEDS.items() if not find_spec(package)]


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Runs record there which code the user trusts, and a test's code is not the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
