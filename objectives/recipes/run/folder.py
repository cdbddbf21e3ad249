"""A run's folder: its name, its options, and the lock that keeps other runs out."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from objectives.recipes.run.errors import RunError
from objectives.recipes.run.files import read_json, reporting_write_errors, write_json
from objectives.recipes.run.upgrade import FORMAT, require_known_format, upgraded_options

_FILES = ("config.json", "metrics.csv", "summary.json", "curve.png", "policy.pt", "model", "checkpoint.pt")


def read_options(folder: Path) -> dict[str, Any]:
    """The recipe's name and the options in ``config.json``, in today's format."""
    saved = read_json(folder / "config.json")
    require_known_format(folder / "config.json", saved.pop("format", 1))
    return upgraded_options(saved)


def write_options(folder: Path, options: dict[str, Any], *, resume: bool) -> None:
    """Write ``config.json``. On a resume, another device or number of threads holds only this time."""
    if not resume:
        refuse_taken(folder)  # it may have been taken while the recipe was being built
    elif (folder / "config.json").exists():
        options = options | {k: v for k, v in read_options(folder).items() if k in ("device", "threads")}
    write_json(folder / "config.json", {"format": FORMAT, **options, "out": str(folder.resolve())})


def new_name(recipe: str) -> Path:
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"{recipe}-{n}")).exists())


def refuse_taken(folder: Path) -> None:
    with reporting_write_errors(folder):
        if folder.exists() and not folder.is_dir():
            raise RunError(f"--out {folder} is a file. Name a folder.")
        taken = [name for name in _FILES if (folder / name).exists()]
    if taken:
        ending = f" {how_to_resume(folder)}" if "config.json" in taken else ""
        raise RunError(f"{folder} already holds a run ({taken[0]}). Choose another --out.{ending}")


def how_to_resume(folder: Path) -> str:
    return f"Continue with: objectives resume {shlex.quote(str(folder))}"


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
