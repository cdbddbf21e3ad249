"""Reading examples from JSON Lines, JSON, CSV, TSV, Excel, Parquet, and folders saved by `datasets`."""

import datetime
import gzip
import io
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from objectives_envs.text._columns import Spelled, find, is_chat, to_example
from objectives_envs.text._extras import require
from objectives_envs.text._tables import find_header, table_rows
from objectives_envs.text.examples import DataError, Example
from objectives_envs.text.prompts import check_size

MAX_BYTES, MAX_ROWS = 2**31, 10_000_000
_PROMPTS = ["prompt", "question", "problem", "messages"]
_ANSWERS = ["answer", "reward_model.ground_truth", "ground_truth", "solution"]
_TEXT_OR_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+")|,(?=\s*+[}\]])')
_GAP = re.compile(r"[\s,\[\]\ufeff]*")


def read_examples(
    path: str | os.PathLike[str],
    *,
    need_answers: bool = True,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    splits: Sequence[str] = ("train",),
    encoding: str | None = None,
) -> list[Example]:
    """Read a data file or folder, and return an `Example` for each row.

    Args:
        path: JSON Lines, JSON, CSV or TSV, also as `.gz`; `.xlsx`; Parquet; or a data set's folder.
        need_answers: Whether a row without an answer is an error.
        prompt_column: By default `prompt`, `question`, `problem` or `messages`. Dots reach into objects.
        answer_column: By default `answer`, `reward_model.ground_truth`, `ground_truth` or `solution`.
        splits: If a folder has splits, the first of these that it has is read.
        encoding: The code page of a text file that is not Unicode, such as `"windows-1251"`.

    Raises:
        DataError: If a row cannot be used. The message names its line.
    """
    prompts = [prompt_column.strip().casefold()] if prompt_column else _PROMPTS
    answers = [answer_column.strip().casefold()] if answer_column else _ANSWERS
    try:
        is_table, rows = _rows(Path(path), prompts, answers, splits, encoding)
        examples = [check_size(to_example(place, row, prompts, answers, is_table)) for place, row in rows]
    except (DataError, ImportError):
        raise
    except Exception as error:  # Each format's library has errors of its own for a damaged file.
        reason = "it does not fit in memory" if isinstance(error, MemoryError) else error
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or reason}") from error
    if not examples:
        raise DataError(f"{path} holds no prompts.")
    unanswered = [example for example in examples if example.answer is None]
    if unanswered and (need_answers or (answer_column and len(unanswered) == len(examples))):
        found = f"in {list(unanswered[0].columns)}. Add it, or use --answer-column or a reward of your own"
        raise DataError(f'{unanswered[0].place}: "{answers[0]}" is missing or empty {found}.')
    return examples


def _rows(path: Path, prompts: list[str], answers: list[str], splits: Any, encoding: str | None) -> Any:
    """Whether the rows come from a table, and each row with its place."""
    if path.is_dir() or path.suffix.lower() == ".parquet" or (raw := _read(path)).startswith(b"PAR1"):
        return True, _numbered(path, _arrow_rows(path, splits))
    names = [{*paths, *(name.split(".")[0] for name in paths)} for paths in (prompts, answers)]
    if raw.startswith(b"PK\3\4") or path.suffix.lower() == ".xlsx":
        sheets = [lines for lines in _sheets(path, raw) if find_header(lines, *names)] or [[]]
        if len(sheets) > 1:
            raise DataError(f"{path} has prompts on {len(sheets)} sheets. Save each in its own file.")
        return True, table_rows(f"{path}, row", sheets[0], *names)
    try:
        text = raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = 1 + max(error.object.count(end, 0, error.start) for end in b"\r\n")
        advice = "Save it as UTF-8, or name its code page, as in --encoding windows-1252"
        raise DataError(f"{path}, line {line}: this is not {encoding or 'Unicode'}. {advice}.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"\n```\s*\Z", "\n", re.sub(r"\A(?:```\w*\n|//.*\n)", "\n", text))  # fences, a comment
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if "json" in suffix or re.match(r"\s*\Z" if suffix in (".csv", ".tsv") else r"\s*([{\[]|\Z)", text):
        return False, _json_rows(path, text, prompts)
    header = re.escape(text.partition("\n")[0])  # Joined files repeat it, after a byte-order mark.
    text = re.sub(f"\ufeff(?<=.\ufeff)(?={header}\n)", "\n", text).replace("\ufeff", "")
    return True, table_rows(f"{path}, line", io.StringIO(text).readlines(), *names)


def _read(path: Path) -> bytes:
    _check_limits(path, path.stat().st_size)
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        blocks = list(itertools.islice(iter(lambda: file.read(2**20), b""), MAX_BYTES // 2**20 + 1))
    _check_limits(path, sum(map(len, blocks)), sum(block.count(b"\n") for block in blocks))
    return b"".join(blocks)


def _check_limits(path: Path, size: int, rows: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise DataError(f"{path} is over the limit of 2 GiB unpacked or {MAX_ROWS:,} lines. Use a part.")


def _sheets(path: Path, raw: bytes) -> Iterator[list[str]]:
    """Each sheet's rows, as those of a CSV file."""
    _check_limits(path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(raw)).infolist()))
    book = require("python_calamine", "lm").load_workbook(io.BytesIO(raw))
    for name in book.sheet_names:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        yield [",".join('"' + _typed(cell).replace('"', '""') + '"' for cell in row) + "\n" for row in rows]


def _typed(cell: Any) -> str:
    """A cell's value as one would type it. Excel keeps 15 digits of a number."""
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(abs(cell.total_seconds())), 60)
        return f"{'-' * (cell.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}".removesuffix(":00")
    if isinstance(cell, datetime.time | datetime.datetime):
        return re.sub(r"\A0(?=\d:)|:00\Z", "", str(cell))
    return f"{cell:.15g}" if type(cell) is float else str(cell)


def _json_rows(path: Path, text: str, prompts: list[str]) -> Iterator[tuple[str, Any]]:
    """The objects that follow one another, on lines of their own or in a list."""
    decoder = json.JSONDecoder(parse_float=Spelled, parse_constant=lambda _: None, object_pairs_hook=_object)
    text = _TEXT_OR_LAST_COMMA.sub(r"\1", text) if re.search(r",\s*+[}\]]", text) else text
    line, start, end, open_lists = 1, 0, 0, 0
    while gap := _GAP.match(text, end):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        open_lists += gap[0].count("[") - gap[0].count("]")
        if start == len(text) and not open_lists:
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # A row of JSON Lines that lacks its end is noticed only on the next one.
            line = line if text.startswith('{"', start) else getattr(error, "lineno", line)
            reason = "it is nested over the limit of 100 deep" if type(error) is RecursionError else error
            raise DataError(f"{path}, line {line}: this is not valid JSON ({reason}).") from None
        table = _json_table(f"{path}, line {line}", value, prompts) if type(value) is dict else None
        yield from _numbered(path, table) if table else [(f"{path}, line {line}", value)]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs) and (twice := [k for k, v in pairs if fields[k] != v]):
        raise ValueError(f'"{twice[0]}" is given two values')
    return fields


def _numbered(path: Path, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _json_table(place: str, value: dict[str, Any], prompts: list[str]) -> list[Any] | None:
    """The rows that `value` holds in one of pandas' layouts, or None if it is a row itself."""
    parts, kinds = list(value.values()), {*map(type, value.values())}
    if column := find(place, value, [name.split(".")[0] for name in prompts]):
        if kinds == {dict} and "role" not in column:
            return [{name: part.get(key) for name, part in value.items()} for key in column]
        if kinds == {list} and len({*map(len, parts)}) == 1 and not is_chat(column):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        return None
    if type(value.get("columns")) is list and {*map(type, value.get("data", []))} == {list}:
        return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]]
    lists = {name: part for name, part in value.items() if type(part) is list and not is_chat(part)}
    tables = {name: part for name, part in lists.items() if {*map(type, part)} == {dict}}
    if len(tables) > 1 and "data" not in tables:
        raise DataError(f"{place}: there are several lists of rows, {[*tables]}. Save each in its own file.")
    return tables.get("data") or next(iter(tables.values()), parts if kinds == {dict} else None)


def _arrow_rows(path: Path, splits: Sequence[str]) -> Iterator[Any]:
    if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        saved = require("datasets", "datasets").load_from_disk(str(path))
        split = saved[_choose_split(path, list(saved), splits)] if isinstance(saved, dict) else saved
        _check_limits(path, split.data.nbytes, len(split))
        return (_as_typed(row, split.data.schema) for row in split.with_format(None))
    names = {file: re.split(r"[-_.]?\d", file.stem)[0] for file in sorted(path.glob("*.parquet"))}
    chosen = path.is_dir() and _choose_split(path, sorted({*names.values()}), splits)
    paths = [file for file, name in names.items() if name == chosen] or [path]  # train-00000-of-00002.parquet
    files = list(map(require("pyarrow.parquet", "lm").ParquetFile, paths))
    groups = [file.metadata.row_group(n) for file in files for n in range(file.num_row_groups)]
    _check_limits(path, sum(group.total_byte_size for group in groups), sum(g.num_rows for g in groups))
    tables = (file.read() for file in files)
    return (_as_typed(row, t.schema) for t in tables for row in t.to_pylist(maps_as_pydicts="strict"))


def _as_typed(value: Any, kind: Any) -> Any:
    """`value`, of the Arrow type or schema `kind`. A float32 1.2 becomes 1.2, not 1.2000000476837158."""
    if isinstance(value, float) and getattr(kind, "bit_width", 64) < 64:
        return float(str(kind.to_pandas_dtype()(value)))
    if isinstance(value, dict) and hasattr(kind, "names"):
        return value | {f.name: _as_typed(value[f.name], f.type) for f in kind if f.name in value}
    is_list = isinstance(value, list) and hasattr(kind, "value_type")
    return [_as_typed(item, kind.value_type) for item in value] if is_list else value


def _choose_split(folder: Path, found: list[str], wanted: Sequence[str]) -> str:
    only = found if len(found) == 1 and found[0] not in ("train", "test") else []
    if names := [name for name in (*wanted, *only) if name in found]:
        return names[0]
    raise DataError(f"{folder} has no split {' or '.join(wanted)}, only {found}. Name a file or a split.")
