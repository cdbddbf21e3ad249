"""The rows of JSON Lines and JSON, in the shapes that people and pandas write."""

import json
import re
from collections.abc import Iterator
from typing import Any

from objectives_envs.text._columns import BadRow, Columns, Row, Spelled, is_chat

_GAP = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(parse_float=Spelled, parse_constant=lambda name: None)


def json_rows(text: str, columns: Columns) -> Iterator[Row]:
    line, counted = 1, 0
    for start, value in _values(text, 0):
        line, counted = line + text.count("\n", counted, start), start
        table = _table(value, columns) if isinstance(value, dict) else None
        for number, row in enumerate([value] if table is None else table, 1):
            place = f"line {line}" if table is None else f"row {number}"
            if not isinstance(row, dict):
                raise BadRow(place, 'a row must be an object, such as {"prompt": "1 + 1?", "answer": "2"}.')
            yield Row(place, list(row.items()))


def _values(text: str, position: int, *, in_list: bool = False) -> Iterator[tuple[int, Any]]:
    """Each value with its offset: those that follow one another, and those in a list at the top level."""
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < len(text):
        if in_list and text[start] == "]":
            return
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line, reason = text.count("\n", 0, start) + 1, "it is nested too deeply, or a number is too long"
            if isinstance(error, json.JSONDecodeError):
                # A row of JSON Lines that lacks its end is noticed only on the next one.
                one_line = text[start:].partition("\n")[0].strip().startswith('{"')
                line, reason = line if one_line else error.lineno, error.msg.removesuffix(" at")
            raise BadRow(f"line {line}", f"this is not valid JSON ({reason}).") from None
        if isinstance(value, list) and not in_list:
            yield from _values(text, start + 1, in_list=True)
        else:
            yield start, value


def _table(value: dict[str, Any], columns: Columns) -> list[Any] | None:
    """The rows that `value` holds, or None if it is a row itself."""
    parts = list(value.values())
    if columns.names_a_prompt(value):
        prompts = columns.prompt_in(value)
        if isinstance(prompts, dict) and _all(parts, dict) and "role" not in prompts:
            return [{name: part.get(key) for name, part in value.items()} for key in prompts]
        is_columns = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
        if is_columns and parts[0] and not is_chat(prompts):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
        return None
    if isinstance(value.get("columns"), list) and _all(value.get("data"), list):
        return [dict(zip(map(str, value["columns"]), cells, strict=False)) for cells in value["data"]]
    tables = {name: part for name, part in value.items() if _all(part, dict) and not is_chat(part)}
    if len(tables) > 1 and "data" not in tables:
        raise BadRow("line 1", f"there are several lists of rows, {list(tables)}. Save each in its own file.")
    if tables:
        return tables.get("data") or next(iter(tables.values()))
    return parts if _all(parts, dict) and columns.names_a_prompt(parts[0]) else None


def _all(items: Any, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)
