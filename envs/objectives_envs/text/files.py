"""Reading examples from JSON Lines, JSON, CSV, TSV, Parquet, and folders saved by `datasets`."""

import codecs
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from objectives_envs.text._columns import BadRow, Columns, Row
from objectives_envs.text._csv_rows import csv_rows
from objectives_envs.text._extras import require
from objectives_envs.text._json_rows import json_rows
from objectives_envs.text.examples import DataError, Example
from objectives_envs.text.prompts import check_size

_IS_JSON = {".json": True, ".jsonl": True, ".ndjson": True, ".csv": False, ".tsv": False}
_PARQUET = b"PAR1"
_WINDOWS = "windows-1252"


def read_examples(
    path: str | os.PathLike[str],
    *,
    need_answers: bool = True,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    splits: Sequence[str] = ("train",),
) -> list[Example]:
    """Read a file or a folder of rows, and return an `Example` for each, with all its columns.

    Args:
        path: JSON Lines, JSON, CSV, TSV or Parquet; or a folder of Parquet files, or one from `save_to_disk`.
        need_answers: Whether a row without an answer is an error.
        prompt_column: By default `prompt`, `question`, `problem` or `messages`. Dots reach into objects.
        answer_column: By default `answer`, `reward_model.ground_truth`, `ground_truth` or `solution`.
        splits: Of a folder that has splits, the first of these that it has is read.

    Raises:
        DataError: Naming the first line or row that cannot be used.

    Examples:
        >>> import pathlib, tempfile
        >>> path = pathlib.Path(tempfile.mkdtemp(), "sums.csv")
        >>> _ = path.write_text("task,sum\\n1 + 1?,2")
        >>> [(e.prompt, e.answer) for e in read_examples(path, prompt_column="task", answer_column="sum")]
        [('1 + 1?', '2')]
    """
    path, columns = Path(path), Columns(prompt_column, answer_column, need_answers=need_answers)
    try:
        rows = _folder_rows(path, splits) if path.is_dir() else _file_rows(path, columns)
        examples = [check_size(columns.example(row, f"{path}, {row.place}")) for row in rows]
        if not examples:
            raise DataError(f"{path} holds no prompts.")
        columns.check_answers(examples)
    except BadRow as bad:
        raise DataError(f"{path}, {bad.place}: {bad.problem}") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}.") from error
    return examples


def _file_rows(path: Path, columns: Columns) -> Iterable[Row]:
    raw = path.read_bytes()
    if raw.startswith(_PARQUET) or path.suffix.lower() == ".parquet":
        return _numbered(_parquet_records(path))
    text = _decode(raw, path) if raw.lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16) else ""
    is_json = _IS_JSON.get(path.suffix.lower(), text.lstrip().startswith(("{", "[")))
    return (json_rows if is_json else csv_rows)(text, columns) if text.strip() else []


def _decode(raw: bytes, path: Path) -> str:
    require("bs4", "lm")
    from bs4 import UnicodeDammit

    found = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), _WINDOWS])
    text, encoding = found.unicode_markup or "", found.original_encoding or ""
    if encoding == _WINDOWS and "\0" not in text:
        # What a spreadsheet on Windows writes. Nothing in the file says so, hence the warning.
        line = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        warnings.warn(
            f"{path}, line {line}, is not UTF-8, so the file is read as Windows-1252.", stacklevel=4
        )
    elif not encoding.startswith("utf") or found.contains_replacement_characters:
        raise DataError(f"{path} is not UTF-8 text. Save it as JSON Lines, JSON, CSV or Parquet.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parquet_records(path: Path) -> list[dict[str, Any]]:
    require("pyarrow", "lm")
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
        return [_as_typed(row, table.schema) for row in table.to_pylist(maps_as_pydicts="strict")]
    except (pyarrow.ArrowException, KeyError) as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from error


def _as_typed(value: Any, kind: Any) -> Any:
    """`value`, of the Arrow type or schema `kind`. A float32 1.2 becomes 1.2, not 1.2000000476837158."""
    if isinstance(value, float) and (width := getattr(kind, "bit_width", 64)) < 64:
        return float(str(np.dtype(f"float{width}").type(value)))
    if isinstance(value, dict) and hasattr(kind, "names"):
        return value | {
            field.name: _as_typed(value[field.name], field.type) for field in kind if field.name in value
        }
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_typed(item, kind.value_type) for item in value]
    return value


def _folder_rows(folder: Path, splits: Sequence[str]) -> Iterable[Row]:
    if any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
        require("datasets", "datasets")
        import datasets

        try:
            saved = datasets.load_from_disk(str(folder))
        except (ValueError, KeyError) as error:
            raise DataError(f"cannot read {folder}: {error}") from error
        split = saved[_choose_split(folder, saved, splits)] if isinstance(saved, dict) else saved
        return _numbered(_as_typed(row, split.data.schema) for row in split.with_format(None))
    by_split: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*.parquet")):  # such as train-00000-of-00002.parquet
        by_split.setdefault(re.split(r"[-_.]?\d", file.stem)[0], []).append(file)
    if not by_split:
        raise DataError(f"{folder} holds no Parquet files, and was not saved by datasets. Name a file.")
    files = by_split[_choose_split(folder, by_split, splits)]
    return _numbered(record for file in files for record in _parquet_records(file))


def _choose_split(folder: Path, found: Iterable[str], wanted: Sequence[str]) -> str:
    found = list(found)
    for name in (*wanted, *(name for name in found if len(found) == 1 and name not in ("train", "test"))):
        if name in found:
            return name
    raise DataError(
        f"{folder} has no split {' or '.join(wanted)}. Name the file or folder of one of {found}."
    )


def _numbered(records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    return (Row(f"row {n}", list(record.items()), is_flat=True) for n, record in enumerate(records, 1))
