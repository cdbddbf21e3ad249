"""Reading examples from JSON Lines, JSON and CSV files."""

import csv
import io
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from objectives_envs.text.examples import DataError, Example, Prompt

_IS_JSON = {".json": True, ".jsonl": True, ".ndjson": True, ".csv": False, ".tsv": False}
_PROMPT_NAMES = ("prompt", "question")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_JSON_GAP = re.compile(r"[\s,\ufeff]*")


class _Row(NamedTuple):
    line: int
    fields: list[tuple[str, Any]]


class _BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def read_examples(path: str | os.PathLike[str], *, need_answers: bool = True) -> list[Example]:
    """Read a file whose rows have a `prompt` (or `question`) and an `answer`. Other fields are ignored.

    Raises:
        DataError: Naming the first line that cannot be used.
    """
    path = Path(path)
    try:
        text = _read_text(path)
        is_json = _IS_JSON.get(path.suffix.lower(), text.lstrip().startswith(("{", "[")))
        rows = _json_rows(text) if is_json else _csv_rows(text)
        examples = [_example(row, path, need_answers) for row in rows] if text.strip() else []
    except _BadLine as bad:
        raise DataError(f"{path}, line {bad.line}: {bad.problem}") from None
    if not examples:
        raise DataError(f"{path} holds no prompts.")
    return examples


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from error
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        # What a spreadsheet on Windows writes. Nothing in the file says so, hence the warning.
        text = raw.decode("cp1252", errors="replace")
        if "\ufffd" in text or "\0" in text:
            raise DataError(
                f"{path} is not UTF-8 text. Save it as JSON Lines, JSON or CSV, in UTF-8."
            ) from None
        line = raw.count(b"\n", 0, error.start) + 1
        warnings.warn(
            f"{path}, line {line}, is not UTF-8, so the file is read as Windows-1252.", stacklevel=3
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(text: str) -> Iterator[_Row]:
    line, counted = 1, 0
    for start, value in _json_values(text, 0):
        line, counted = line + text.count("\n", counted, start), start
        if not isinstance(value, dict):
            raise _BadLine(line, 'a row must be an object, such as {"prompt": "1 + 1?", "answer": "2"}.')
        yield _Row(line, list(value.items()))


def _json_values(text: str, position: int, *, in_list: bool = False) -> Iterator[tuple[int, Any]]:
    """Each value with its offset: those that follow one another, and those in a list at the top level."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None)
    while (gap := _JSON_GAP.match(text, position)) and (start := gap.end()) < len(text):
        if in_list and text[start] == "]":
            return
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row of JSON Lines that lacks its end is noticed only on the next one.
            one_line = text[start:].partition("\n")[0].strip().startswith('{"')
            line = text.count("\n", 0, start) + 1 if one_line else error.lineno
            raise _BadLine(line, f"this is not valid JSON ({error.msg.removesuffix(' at')}).") from None
        except RecursionError:
            raise _BadLine(text.count("\n", 0, start) + 1, "the JSON is nested too deeply.") from None
        if isinstance(value, list) and not in_list:
            yield from _json_values(text, start + 1, in_list=True)
        else:
            yield start, value


def _csv_rows(text: str) -> Iterator[_Row]:
    lines = io.StringIO(text).readlines()
    skipped, separator = _find_header(lines)
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    line, header = skipped + 1, None
    try:
        for cells in ([cell.strip() for cell in cells] for cells in reader):
            header = header or cells
            if any(cells[len(header) :]):
                problem = f"there are {len(cells)} cells, but the header has {len(header)}."
                raise _BadLine(line, f"{problem} Put text that contains {separator!r} in double quotes.")
            if any(cells) and cells != header:
                yield _Row(line, list(zip(header, cells, strict=False)))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _BadLine(line, f"this is not valid CSV ({error}). Check the row's double quotes.") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """How many lines stand above the header, and the separator that makes it one."""
    for skipped, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for separator in _SEPARATORS:
            if any(_name(cell.strip().strip('"')) in _PROMPT_NAMES for cell in line.split(separator)):
                return skipped, separator
    raise _BadLine(1, 'no column is named "prompt". Start the file with a header such as: prompt,answer')


def _example(row: _Row, path: Path, need_answers: bool) -> Example:
    names = [_name(name) for name, _ in row.fields]
    for name in (*_PROMPT_NAMES, "answer"):
        if names.count(name) > 1:
            raise _BadLine(row.line, f'there are two fields named "{name}". Rename one.')
    fields = {name: value for name, (_, value) in zip(names, row.fields, strict=True)}
    prompt = next((fields[name] for name in _PROMPT_NAMES if name in fields), None)
    if _is_blank(prompt):
        raise _BadLine(row.line, f'"prompt" is missing or empty. The row has the fields {names}.')
    answer = fields.get("answer")
    if _is_blank(answer):
        if need_answers:
            raise _BadLine(row.line, '"answer" is missing or empty. Add it, or use a reward of your own.')
        answer = None
    elif not isinstance(answer, str):
        answer = json.dumps(answer, ensure_ascii=False)
    if re.search("[\ud800-\udfff]", json.dumps(prompt, ensure_ascii=False)):
        raise _BadLine(row.line, '"prompt" holds half of a character, such as an emoji that was cut in two.')
    return Example(_prompt(prompt, row.line), answer, source=f"{path}, line {row.line}")


def _prompt(value: Any, line: int) -> Prompt:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(_is_message(message) for message in value):
        return value
    raise _BadLine(
        line, '"prompt" must be text, or a list of messages that each have a "role" and a "content".'
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _name(text: str) -> str:
    return text.strip().casefold()
