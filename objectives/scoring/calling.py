"""Calling a module that takes a TensorDict."""

from typing import Any

from tensordict import TensorDictBase

from objectives._utils.checks import check_type
from objectives.batch.layout import Layout
from objectives.batch.view import BatchView
from objectives.scoring.modules import state_keys


def call_on(module: Any, entries: TensorDictBase, view: BatchView) -> TensorDictBase:
    """`entries` with what the module has written into it."""
    if view.time_dim() != view.batch.ndim - 1 and state_keys(module):
        raise ValueError(
            f"A recurrent network needs time last, but the batch's names are {view.batch.names}."
        )
    own = getattr(module, "layout", None)
    if isinstance(own, Layout) and own is not view.layout:
        view.layout.impose(own, entries)
    out = module(entries)
    check_type(f"The output of {type(module).__name__}", out, TensorDictBase, "a TensorDict")
    return entries if out is entries else entries.update(out)
