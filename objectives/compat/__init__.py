"""Drop-in replacements for TorchRL's losses, and a hook for TorchRL's trainers."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from objectives.compat.torchrl import *

__all__ = ["A2CLoss", "AdaptKL", "ClipPPOLoss", "IPPOLoss", "KLPENPPOLoss", "MAPPOLoss", "PPOLoss"]
__all__ += ["DAPO", "CISPOLoss", "GRPOLoss"]


def __getattr__(name: str) -> Any:
    """Import the drop-ins on first use. They need one version of TorchRL, and the other adapters do not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("objectives.compat.torchrl"), name)
