"""Lets the core's tests run on an older TorchRL, where those that need 0.15 itself are skipped."""

import pytest
from torchrl import collectors

Collector = getattr(collectors, "Collector", None) or collectors.SyncDataCollector


def drop_ins():
    """The drop-ins. On another TorchRL than theirs, the test that calls this is skipped."""
    return pytest.importorskip("objectives.compat.torchrl", exc_type=ImportError)


def ClipPPOLoss(*args, **options):
    return drop_ins().ClipPPOLoss(*args, **options)
