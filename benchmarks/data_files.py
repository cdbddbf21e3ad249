"""The CPU time that it takes to read 100,000 rows of each kind of data file, and how it grows."""

import csv
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import harness
import openpyxl
import pyarrow.parquet

from objectives_envs.text import read_examples

ROWS = 100_000
MAX_SECONDS = 5
MAX_GROWTH = 15  # for ten times the rows, with room for the larger size falling out of a cache


def write(path: Path, count: int) -> Path:
    rows = [
        {
            "prompt": f'Ann has {n} pears, and buys 3 at the "Café". How many has she?',
            "answer": n + 3,
            "id": n,
        }
        for n in range(count)
    ]
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for cells in table:
            sheet.append(cells)
        book.save(path)
    else:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8", newline="") as file:
            if path.suffix in (".csv", ".tsv"):
                csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(table)
            elif path.suffix == ".json":
                json.dump(rows, file, indent=1)
            else:
                file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return path


def seconds(path: Path, count: int) -> float:
    """The least of three readings."""
    times = []
    for _ in range(3):
        start = time.process_time()
        found = len(read_examples(path))
        times.append(time.process_time() - start)
        assert found == count
    return min(times)


def main() -> int:
    harness.options(harness.parser(__doc__))
    met = []
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "tsv", "json", "jsonl", "jsonl.gz", "parquet", "xlsx"):
            path = Path(folder, f"rows.{kind}")
            small, large = (seconds(write(path, count), count) for count in (ROWS // 10, ROWS))
            met.append(large <= MAX_SECONDS and large <= MAX_GROWTH * small)
            verdict = f"bars {MAX_SECONDS} s and {MAX_GROWTH}x {'met' if met[-1] else 'MISSED'}"
            print(
                f"{kind:<9} {large:.2f} s, {large / small:.1f}x a tenth of the rows   {verdict}", flush=True
            )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
