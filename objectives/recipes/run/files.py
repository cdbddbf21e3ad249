"""A run folder's files, written so that a crash or a full disk leaves the old one whole."""

import contextlib
import json
import os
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
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as is not None and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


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
