"""The rows of CSV, TSV and Excel files, as people and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from objectives_envs.text.examples import DataError

_QUOTED_CELL = re.compile(r'(?:^|\t) *"(?:[^"]|"")*+"(?:\t|$)', re.MULTILINE)
# Where an unquoted comma may have split a cell. A \0 stands between two cells.
_IN_NUMBER = re.compile(r"(?<![\d.])\d{1,3}\0\d{3}(?!\d)")
_IN_SENTENCE = re.compile(r"\S\0 [^\s\0](?=[^\0]*(?<! )(?:\0|$))")
_PADDED_QUOTE = re.compile(r'(?:^|[,;\t|]) +"')
_IN_DECIMAL = re.compile(r"(?<![\d.])\d+\0\d+\Z")
# In any language: #VALUE!, #WERT!, #¿NOMBRE?, #N/A, #Н/Д.
_ERROR = re.compile(r"#(?:[¡¿]?[^\W\da-z]{2}[^a-z]*[!?]|[^\W\d]/[^\W\d]|N[VB]|#{2,})|Err:5\d\d")
_SPLIT = "a separator seems to split a cell. Put that cell in double quotes."
_INDENTED = re.compile(r"^(?: {2}| ?\t)[ \t]*\S", re.MULTILINE)


class _Record(NamedTuple):
    place: str
    cells: list[str]
    names: list[str]
    text: str


def find_header(lines: list[str], prompts: set[str], answers: set[str]) -> tuple[int, str] | None:
    """The header's index and separator. A title such as "Question" loses to a line with more names."""
    rows = {(n, s): {*_names(line.split(s))} - {""} for n, line in enumerate(lines[:20]) for s in ",;\t|"}
    ranks = {at: (bool(names & answers), len(names) > 1) for at, names in rows.items() if names & prompts}
    return max(ranks, key=ranks.__getitem__, default=None)


def table_rows(where: str, lines: list[str], prompts: set[str], answers: set[str]) -> Iterator[Any]:
    if not (found := find_header(lines, prompts, answers)):
        raise DataError(f"{where} 1: no header names a column {sorted(prompts)}. See --prompt-column.")
    (place, header, names, _), *rows = _records(where, lines, *found)
    read = [index for index, name in enumerate(names) if name in prompts or name in answers] or [0]
    if len({names[index] for index in read}) < len(read):
        raise DataError(f"{place}: two of the columns {names} have the same name. Rename one.")

    def is_split(pattern: re.Pattern[str], row: _Record) -> bool:
        pairs = pattern.findall("\0".join(row.cells[read[0] : read[-1] + 2]))
        return len(row.names) > read[-1] + 1 and any(pair.replace("\0", ",") in row.text for pair in pairs)

    # A decimal comma is suspect if it explains every number in the next column, and few rows have one.
    numbered = [row for row in rows if "".join(row.names[read[-1] + 1 :][:1]).isdigit()]
    if 0 < 2 * len(numbered) <= len(rows) and all(is_split(_IN_DECIMAL, row) for row in numbered):
        raise DataError(f"{numbered[0].place}: {_SPLIT}")
    if (merged := [row for row in rows if "\n" in row.text.strip()]) and all(
        _looks_like_rows(row, found[1], lines[found[0]]) for row in merged
    ):
        raise DataError(f"{merged[0].place}: a quote seems to join several rows. Mend it, or use JSON Lines.")
    most_cells = max(len(header), min(len(row.cells) for row in rows) if len(rows) > 1 else 0)
    fullest_first = sorted(rows, key=lambda row: -len(row.names))
    most_filled = next((len(row.names) for row in fullest_first if not is_split(_IN_NUMBER, row)), 0)
    columns = [(name.strip(), name.strip().casefold() in prompts) for name in header]
    for row in rows:
        place, cells, own, text = row
        if own == names or (found[1] == "|" and re.fullmatch(r"[-:|\s]+", text)):  # Markdown's rule
            continue
        if not prompts.isdisjoint(own) and (answers & {*own} or {*own} <= {*names, *prompts}):
            raise DataError(f"{place}: this is a second, different header. Keep one header for all rows.")
        unnamed = own[len(names)] if len(own) > len(names) else ""
        is_wide = len(own) > min(len(header), most_filled) or (unnamed.isdigit() and f",{unnamed}" in text)
        is_prose = 0 < text.count(", ") < text.count(",") and is_split(_IN_SENTENCE, row)
        if is_wide or is_prose or (len(cells) > most_cells and read[-1] + 1 < len(header)):
            raise DataError(f"{place}: {_SPLIT}")
        if errors := [cells[n] for n in read if n < len(cells) and _ERROR.fullmatch(cells[n].strip())]:
            raise DataError(f"{place}: {errors[0]} is a spreadsheet's error. Mend it, or remove the row.")
        yield place, {k: _trimmed(c, is_prompt) for (k, is_prompt), c in zip(columns, cells, strict=False)}


def _records(where: str, lines: list[str], start: int, sep: str) -> Iterator[_Record]:
    has_quoting = sep != "\t" or _QUOTED_CELL.search("".join(lines))  # if not, a double quote is only text
    style: Any = {"delimiter": sep, "quotechar": '"' if has_quoting else None}
    reader, end = csv.reader(lines[start:], skipinitialspace=True, strict=True, **style), start
    try:
        for cells in reader:
            text = "".join(own := lines[end : start + reader.line_num])
            if sep == "\t" and own[1:] and 0 < own[0].count(sep) == own[-1].count(sep) == len(cells) - 1:
                raise csv.Error("a quoted cell runs on into what looks like the next row")
            if f"{sep} " not in lines[start] and (' "' not in text or not _PADDED_QUOTE.search(text)):
                cells = next(csv.reader(own, **style))  # with the spaces that may indent code
            if names := _names(cells):
                yield _Record(f"{where} {end + 1}", cells, names, text)
            end += len(own)
    except csv.Error as error:
        raise DataError(f"{where} {end + 1}: this is not valid CSV ({error}). Check its quotes.") from None


def _looks_like_rows(record: _Record, sep: str, header: str) -> bool:
    """Whether each of its lines has a row's separators. One with a space after it belongs to a sentence."""
    in_prose = f"{sep} " if f"{sep} " not in header else "\n"
    counts = {line.count(sep) - line.count(in_prose) for line in record.text.split("\n") if line.strip()}
    return len(record.cells) > 1 and counts == {len(record.cells) - 1}


def _names(cells: list[str]) -> list[str]:
    """The cells as they are compared with names, up to the last that holds something."""
    names = [cell.strip().strip('"').casefold() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _trimmed(cell: str, is_prompt: bool) -> str:
    bare = cell.strip()
    return cell if bare != cell and (is_prompt or "\n" in bare) and _INDENTED.search(cell) else bare
