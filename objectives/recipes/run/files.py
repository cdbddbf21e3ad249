"""A run folder's files, written so that a crash or a full disk leaves the old one whole."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from objectives.recipes.run.errors import RunError, first_line


@contextlib.contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save meets the OSError, then raises a RuntimeError of its own while it closes the archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        reason = cause.strerror or first_line(cause)
        raise RunError(f"cannot write {path}: {reason}. What was saved before is intact.") from error


@contextlib.contextmanager
def atomic_write(path: Path, *, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on the disk."""
    partial = path.with_name(path.name + ".partial")
    with reporting_write_errors(path):
        try:
            partial.unlink(missing_ok=True)  # it may be a link to another file
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as is not None and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Give an empty folder, which takes the place of `path` only once it is complete and on the disk."""
    partial, previous = (path.with_name(f"{path.name}.{ending}") for ending in ("partial", "previous"))
    with reporting_write_errors(path):
        try:
            _remove(partial)
            partial.mkdir()
            yield partial
            for written in filter(Path.is_file, partial.rglob("*")):
                sync(written)
            if os.path.lexists(path):
                _remove(previous)
                path.rename(previous)
            partial.rename(path)
        finally:
            if previous.exists() and not path.exists():  # stopped between the two renames, now or earlier
                previous.rename(path)
            _remove(partial)
        _remove(previous)


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def sync(path: Path) -> None:
    """Wait until what was written to a file is on the disk."""
    with reporting_write_errors(path), path.open("ab") as file:
        os.fsync(file.fileno())


def json_bytes(record: Mapping[str, Any], indent: int | None = None) -> bytes:
    """`record` and a line end, in UTF-8. Text stays readable, and half a character becomes its escape."""
    return json.dumps(record, indent=indent, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def without_nan(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become None."""
    return json.loads(json.dumps(record), parse_constant=lambda _: None)


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json_bytes(without_nan(record), indent=2))


def read_json(path: Path) -> dict[str, Any]:
    """Read a record of a run folder."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise RunError(f"{path.parent} holds no run: there is no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise RunError(f"cannot read {path}: {first_line(error)}.") from error
    if not isinstance(record, dict):
        raise RunError(f"cannot read {path}: it does not hold a JSON object.")
    return record
