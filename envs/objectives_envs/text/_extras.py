"""Imports of optional dependencies."""

import importlib.util


def require(module: str, extra: str) -> None:
    """Say which extra brings `module`, if it is missing."""
    if importlib.util.find_spec(module) is None:
        fix = f'run pip install ".[{extra}]" in a checkout.'
        raise ModuleNotFoundError(
            f'{module} comes with the "{extra}" extra of tdobjectives: {fix}', name=module
        )
