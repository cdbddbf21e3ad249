"""The rows of CSV, TSV and Excel files, as people and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from objectives_envs.text.examples import DataError

_QUOTED_CELL = re.compile(r'(?:^|\t) *"(?:[^"]|"")*+"(?:\t|$)', re.MULTILINE)
# Where an unquoted comma may have split a cell. A \0 stands between two cells.
_IN_NUMBER = re.compile(r"(?<![\d.])\d{1,3}\0\d{3}(?!\d)")
_IN_SENTENCE = re.compile(r"\S\0 [^\s\0](?=[^\0]*(?<! )(?:\0|$))")
_ERROR = re.compile(r"#(?:N/A|NAME\?|ERROR!|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|#{2,})|Err:5\d\d")
_INDENTED = re.compile(r"^(?: {2}| ?\t)[ \t]*\S", re.MULTILINE)


def find_header(lines: list[str], prompts: set[str], answers: set[str]) -> tuple[int, str] | None:
    """The header's index and separator. A title such as "Question" loses to a line with more names."""
    rows = {(n, s): {*_names(line.split(s))} - {""} for n, line in enumerate(lines[:20]) for s in ",;\t|"}
    ranks = {at: (bool(names & answers), len(names) > 1) for at, names in rows.items() if names & prompts}
    return max(ranks, key=ranks.__getitem__, default=None)


def table_rows(where: str, lines: list[str], prompts: set[str], answers: set[str]) -> Iterator[Any]:
    if not (found := find_header(lines, prompts, answers)):
        raise DataError(f"{where} 1: no header names a column {sorted(prompts)}. See --prompt-column.")
    (place, header, _), *rows = (row for row in _records(where, lines, *found) if _names(row[1]))
    names = _names(header)
    read = [index for index, name in enumerate(names) if name in prompts or name in answers] or [0]
    if len({names[index] for index in read}) < len(read):
        raise DataError(f"{place}: two of the columns {names} have the same name. Rename one.")

    def is_split(pattern: re.Pattern[str], cells: list[str], text: str) -> bool:
        pairs = pattern.findall("\0".join(cells[read[0] : read[-1] + 2]))
        return any(pair.replace("\0", ",") in text for pair in pairs) and len(_names(cells)) > read[-1] + 1

    most_cells = max(len(header), min(len(cells) for _, cells, _ in rows) if len(rows) > 1 else 0)
    most_filled = max([0, *(len(_names(c)) for _, c, text in rows if not is_split(_IN_NUMBER, c, text))])
    for place, cells, text in rows:
        if (own := _names(cells)) == names:
            continue
        if prompts & {*own} and (answers & {*own} or {*own} <= {*names, *prompts}):
            raise DataError(f"{place}: this is a second, different header. Keep one header for all rows.")
        unnamed = "".join(own[len(names) :][:1])
        is_wide = len(own) > min(len(header), most_filled) or (unnamed.isdigit() and f",{unnamed}" in text)
        is_prose = is_split(_IN_SENTENCE, cells, text) and text.count(",") > text.count(", ")
        if is_wide or is_prose or (len(cells) > most_cells and read[-1] + 1 < len(header)):
            raise DataError(f"{place}: a separator seems to split a cell. Put that cell in double quotes.")
        if errors := [cells[n] for n in read if n < len(cells) and _ERROR.fullmatch(cells[n].strip())]:
            raise DataError(f"{place}: {errors[0]} is a spreadsheet's error. Mend it, or remove the row.")
        yield place, {k.strip(): _trimmed(c, k, prompts) for k, c in zip(header, cells, strict=False)}


def _records(where: str, lines: list[str], start: int, sep: str) -> Iterator[tuple[str, list[str], str]]:
    has_quoting = sep != "\t" or _QUOTED_CELL.search("".join(lines))  # if not, a double quote is only text
    style: Any = {"delimiter": sep, "quotechar": '"' if has_quoting else None}
    reader, end = csv.reader(lines[start:], skipinitialspace=True, strict=True, **style), start
    try:
        for cells in reader:
            text = "".join(own := lines[end : start + reader.line_num])
            if sep == "\t" and own[1:] and 0 < own[0].count(sep) == own[-1].count(sep) == len(cells) - 1:
                raise csv.Error("a quoted cell runs on into what looks like the next row")
            if f"{sep} " not in lines[start] and not re.search(r'(?:^|[,;\t|]) +"', text):
                cells = next(csv.reader(own, **style))  # with the spaces that may indent code
            yield f"{where} {end + 1}", cells, text
            end += len(own)
    except csv.Error as error:
        raise DataError(f"{where} {end + 1}: this is not valid CSV ({error}). Check its quotes.") from None


def _names(cells: list[str]) -> list[str]:
    """The cells as they are compared with names, up to the last that holds something."""
    last = next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)
    return [cell.strip().strip('"').casefold() for cell in cells[:last]]


def _trimmed(cell: str, name: str, prompts: set[str]) -> str:
    is_code = _INDENTED.search(cell) and ("\n" in cell.strip() or name.strip().casefold() in prompts)
    return cell if is_code else cell.strip()
