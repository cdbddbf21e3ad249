"""Checkpoints: one file of tensors and plain values, replaced atomically, with the one before it kept."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from objectives.recipes.run.errors import RunError, first_line, note
from objectives.recipes.run.files import atomic_write
from objectives.recipes.run.folder import read_options
from objectives.recipes.run.snapshot import on_host
from objectives.recipes.run.upgrade import FORMAT, require_known_format, upgraded_checkpoint

LATEST = "checkpoint.pt"
PREVIOUS = "checkpoint.previous.pt"
# What numpy's arrays and scalars of numbers are pickled with. Its generators keep their state in them.
_NUMPY = [np.ndarray, np.dtype, np.empty(1).__reduce__()[0], np.int64(0).__reduce__()[0]]
_NUMPY += [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Write `state` as the folder's latest checkpoint."""
    with atomic_write(folder / LATEST, keep_old_as=folder / PREVIOUS) as file:
        torch.save({"format": FORMAT, **on_host(state)}, file)


def load_checkpoint(folder: Path, *, set_aside_damaged: bool = False) -> dict[str, Any] | None:
    """Read the folder's last good checkpoint onto the CPU, or return None if it never had one.

    No code is unpickled. ``["shared"][name]`` is the state of a part that was given to `Run.start`.

    Args:
        set_aside_damaged: Rename a damaged ``checkpoint.pt``. A run that goes on needs this, or its next
            save would keep the damaged file as the previous checkpoint, in place of the good one.
    """
    problems = []
    for path in (folder / LATEST, folder / PREVIOUS):
        if not path.exists():
            continue
        try:
            state = _read(path)
        except Exception as error:  # a broken archive fails in many ways
            has_code = isinstance(error, pickle.UnpicklingError)
            reason = "it holds more than tensors and plain values" if has_code else first_line(error)
            problems.append(f"{path} is damaged ({reason})")
            continue
        require_known_format(path, state["format"])
        if problems:
            note(f"{problems[0]}; using {path.name}.")
            if set_aside_damaged:
                (folder / LATEST).replace(folder / "checkpoint.damaged.pt")
        return upgraded_checkpoint(state, lambda: read_options(folder))
    if problems:
        raise RunError(f"{', and '.join(problems)}. Restore a copy, or start a new run.")
    return None


def require_checkpoint(folder: Path) -> dict[str, Any]:
    """`load_checkpoint`, for a caller that has no use for a run without one."""
    if (state := load_checkpoint(folder)) is None:
        raise RunError(f"{folder} has no checkpoint yet.")
    return state


def _read(path: Path) -> dict[str, Any]:
    # torch.load does not look at the archive's checksums, and would accept flipped bits in the weights.
    with zipfile.ZipFile(path) as archive, torch.serialization.safe_globals(_NUMPY):
        if archive.testzip() is not None:
            raise ValueError("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(state, dict) or "format" not in state:
        raise ValueError("it has no format version")
    return state
