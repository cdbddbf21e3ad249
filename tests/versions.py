"""Lets the core's tests run on an older TorchRL, where those that need 0.15 itself are skipped."""

import pytest
from torchrl import collectors


def Collector(*args, **options):
    if hasattr(collectors, "Collector"):
        return collectors.Collector(*args, **options)
    if options.pop("compact_obs", False):
        pytest.skip("this TorchRL has no compact_obs")
    options.pop("auto_register_policy_transforms", None)  # the older class never does
    return collectors.SyncDataCollector(*args, **options)


def drop_ins():
    """The drop-ins. On another TorchRL than theirs, the test that calls this is skipped."""
    return pytest.importorskip("objectives.compat.torchrl", exc_type=ImportError)


def ClipPPOLoss(*args, **options):
    return drop_ins().ClipPPOLoss(*args, **options)
