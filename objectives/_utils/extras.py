"""Imports of optional dependencies."""

import importlib
from importlib import metadata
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


def require_torchrl(extra: str) -> None:
    """Refuse any TorchRL but the release that the drop-ins and the command are built on."""
    if (found := metadata.version("torchrl")).split(".")[:2] != ["0", "15"]:
        raise ImportError(
            f'This needs TorchRL 0.15, but {found} is installed. The "{extra}" extra of '
            f'tdobjectives installs it: run pip install ".[{extra}]" in a checkout.'
        )
