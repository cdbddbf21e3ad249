"""Choosing a run's folder, and keeping other runs out of it."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path

import filelock

from objectives.recipes.run.checkpoint import LATEST
from objectives.recipes.run.errors import RunError
from objectives.recipes.run.files import reporting_write_errors

_RUN_FILES = ("config.json", "metrics.csv", "summary.json", "curve.png", "policy.pt", "model", LATEST)


def new_folder_name(recipe: str) -> Path:
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"{recipe}-{n}")).exists())


def refuse_taken(folder: Path) -> None:
    with reporting_write_errors(folder):
        if folder.exists() and not folder.is_dir():
            raise RunError(f"--out {folder} is a file. Name a folder.")
        taken = [name for name in _RUN_FILES if (folder / name).exists()]
    if taken:
        ending = f", or use: {resume_command(folder)}" if "config.json" in taken else "."
        raise RunError(f"{folder} already holds a run ({taken[0]}). Choose another --out{ending}")


def resume_command(folder: Path) -> str:
    return f"objectives resume {shlex.quote(str(folder))}"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and be the only process that trains in it."""
    with contextlib.ExitStack() as held:
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
            except filelock.Timeout:
                raise RunError(f"another process is training in {folder}. Stop it first.") from None
        yield
