"""The rows of CSV and TSV, as people and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from objectives_envs.text._columns import BadRow, Columns, Row

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_INDENTED = re.compile(r"^(?: {2}| ?\t)[ \t]*\S", re.MULTILINE)
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")


class _Record(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def width(self) -> int:
        """The number of cells up to the last one that holds something."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def csv_rows(text: str, columns: Columns) -> Iterator[Row]:
    for first_line, lines in _joined_files(text, columns):
        skipped, separator = _find_header(lines, columns) or (None, "")
        if skipped is None:
            raise BadRow("line 1", columns.no_header)
        header, *records = _records(lines[skipped:], separator, first_line + skipped)
        names = [name.strip() for name in header.cells]
        records = [r for r in records if r.width and [cell.strip() for cell in r.cells] != names]
        _refuse_spills(header, records, separator, columns)
        # Where the header is padded, so are the rows. Elsewhere spaces may be the indentation of code.
        is_padded = any(cell[:1].isspace() for cell in header.text.split(separator) if cell.strip())
        for record in records:
            cells = record.cells if is_padded else _with_indentation(record, separator)
            fields = [(name, _trimmed(cell, name, columns)) for name, cell in zip(names, cells, strict=False)]
            yield Row(f"line {record.line}", fields, is_flat=True)


def _joined_files(text: str, columns: Columns) -> Iterator[tuple[int, list[str]]]:
    """The first line's number and the lines of each file. A byte-order mark and a header begin a new one."""
    files: list[list[str]] = []
    for part in text.split("\ufeff"):
        if files and not _find_header([part.partition("\n")[0]], columns):
            files[-1].append(part)
        elif part:
            files.append([part])
    first_line = 1
    for file in map("".join, files):
        yield first_line, io.StringIO(file).readlines()
        first_line += file.count("\n")


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str] | None:
    """How many lines stand above the header, and the separator that makes it one."""
    for skipped, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for separator in _SEPARATORS:
            if columns.names_a_prompt(cell.strip().strip('"') for cell in line.split(separator)):
                return skipped, separator
    return None


def _records(lines: list[str], separator: str, first_line: int) -> list[_Record]:
    # TSV is often written without quoting. Then each line is a row, and a double quote is only text.
    plain = [_Record(n, line.rstrip("\n").split("\t"), line) for n, line in enumerate(lines, first_line)]
    is_grid = separator == "\t" and len({len(record.cells) for record in plain if record.width}) == 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    records, start = [], 0
    try:
        for cells in reader:
            records.append(_Record(first_line + start, cells, "".join(lines[start : reader.line_num])))
            start = reader.line_num
    except csv.Error as error:
        if is_grid:
            return plain
        problem = f"this is not valid CSV ({error}). Check the row's double quotes."
        raise BadRow(f"line {first_line + start}", problem) from None
    has_merged = any("\t" in cell for record in records for cell in record.cells)
    return plain if is_grid and has_merged else records


def _refuse_spills(header: _Record, records: list[_Record], separator: str, columns: Columns) -> None:
    """An unquoted separator, as in 1,200, pushes the rest of its row to the right."""
    last_read = max((index for index, name in enumerate(header.cells, 1) if columns.reads(name)), default=0)
    # Only a cell that is read can spill harmfully, so a number counts if it begins in one.
    is_split = [
        separator == "," and any(_is_split_at(record, index) for index in range(min(last_read, record.width)))
        for record in records
    ]
    others = [record for record, split in zip(records, is_split, strict=True) if not split]
    usual_width = max([last_read, *(record.width for record in others)]) if others else header.width
    usual_cells = max(len(record.cells) for record in [header, *others])
    for record, split in zip(records, is_split, strict=True):
        is_wider = split and (record.width > usual_width or len(record.cells) > usual_cells)
        unnamed = record.cells[header.width : record.width]
        if is_wider or record.width > len(header.cells) or (unnamed and unnamed[0][:1].isdigit()):
            count = f"there are {max(record.width, len(record.cells) * is_wider)} cells"
            raise BadRow(
                f"line {record.line}",
                f"{count}, more than the header or the other rows fill. "
                f"Put text or a number that contains {separator!r} in double quotes.",
            )


def _is_split_at(record: _Record, index: int) -> bool:
    pair = ",".join(cell.strip() for cell in record.cells[index : index + 2])
    found = _THOUSANDS.search(pair, max(len(record.cells[index].strip()) - 3, 0)) if "," in pair else None
    return found is not None and pair in record.text


def _with_indentation(record: _Record, separator: str) -> list[str]:
    """The cells, with the spaces that the reader skips in search of a double quote."""
    spaced = next(csv.reader([record.text], delimiter=separator), []) if "  " in record.text else []
    is_same = [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in record.cells]
    return spaced if is_same else record.cells


def _trimmed(cell: str, name: str, columns: Columns) -> str:
    is_code = _INDENTED.search(cell) and ("\n" in cell.strip() or columns.names_a_prompt([name]))
    return cell if is_code else cell.strip()
