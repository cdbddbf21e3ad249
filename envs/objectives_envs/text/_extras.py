"""Imports of optional dependencies."""

import importlib.util
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    if importlib.util.find_spec(name := module.partition(".")[0]) is None:
        fix = f'run pip install ".[{extra}]" in a checkout.'
        raise ModuleNotFoundError(f'{name} comes with the "{extra}" extra of tdobjectives: {fix}', name=name)
    return importlib.import_module(module)
