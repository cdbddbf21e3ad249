"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f'{error.name} is not installed. It comes with the "{extra}" extra of tdobjectives: '
            f'run pip install ".[{extra}]" in a checkout.',
            name=error.name,
        ) from None
