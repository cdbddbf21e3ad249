"""Where a run's metrics go: ``metrics.csv``, the progress bar, a TorchRL logger, and ``curve.png``."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchrl.record.loggers import Logger, get_logger

from objectives._utils.extras import require
from objectives.recipes.run.config import RunConfig
from objectives.recipes.run.errors import RunError
from objectives.recipes.run.files import atomic_write, reporting_write_errors


class MetricsTable:
    """``metrics.csv``: a row per iteration, written as the run goes. A NaN is an empty cell."""

    def __init__(self, path: Path, *, keep_rows: int) -> None:
        """Keep the first `keep_rows` rows. Later ones are newer than the checkpoint, and will come again."""
        self.path = path
        self._rewrite(self.read()[:keep_rows] if keep_rows and path.exists() else [])

    def append(self, row: Mapping[str, float]) -> None:
        """Add a row. A column that it brings is empty in the rows before."""
        cells = {name: "" if math.isnan(value) else value for name, value in row.items()}
        if not cells.keys() <= set(self._columns):
            return self._rewrite([*self.read(), cells])
        with reporting_write_errors(self.path), self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(cells)

    def read(self) -> list[dict[str, str]]:
        """All the rows."""
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            rows = csv.DictReader(file)
            if rows.fieldnames and "iteration" not in rows.fieldnames:
                raise RunError(f'{self.path} has no column "iteration". Save it with commas, in UTF-8.')
            return [{_as_text(name): cell for name, cell in row.items() if name} for row in rows]

    def _rewrite(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(name for row in rows for name in row))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, extrasaction="ignore", lineterminator="\n")
        if rows:
            writer.writeheader()
            writer.writerows(rows)
        with atomic_write(self.path) as file:
            file.write(text.getvalue().encode())


class Report:
    """Sends each iteration's metrics everywhere. The curve shows column `y` against column `x`."""

    def __init__(self, config: RunConfig, folder: Path, *, done: int, total: int, x: str, y: str) -> None:
        self._folder, self._x, self._y = folder, x, y
        self.table = MetricsTable(folder / "metrics.csv", keep_rows=done)
        self._logger = _open_logger(config, folder)
        self._bar = require("tqdm", "train").tqdm(
            desc=config.recipe, total=total, initial=done, disable=not config.progress, dynamic_ncols=True
        )

    @staticmethod
    def require_packages(config: RunConfig) -> None:
        """Fail now, rather than after the training, if something that the report needs is missing."""
        require("tqdm", "train")
        require("matplotlib", "train")
        if config.logger is not None:
            require(config.logger, config.logger)

    def add(self, row: Mapping[str, float]) -> None:
        """Record one iteration."""
        row = {_as_text(name): value for name, value in row.items()}
        self.table.append(row)
        known = {name: value for name, value in row.items() if not math.isnan(value)}
        if self._logger is not None:
            self._logger.log_metrics(known, step=int(row[self._x]))
        if self._y in known:
            self._bar.set_postfix({self._x: str(row[self._x]), self._y: row[self._y]}, refresh=False)
        self._bar.update()

    def draw_curve(self) -> None:
        """Write ``curve.png`` from the table, which also holds the rows from before a resume."""
        rows = [row for row in self.table.read() if row.get(self._y)]
        # A bare Figure needs no display, and leaves the state of pyplot alone.
        figure = require("matplotlib.figure", "train").Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.plot([float(row[self._x]) for row in rows], [float(row[self._y]) for row in rows], marker=".")
        axes.set(xlabel=self._x, ylabel=self._y)
        axes.grid(alpha=0.3)
        with atomic_write(self._folder / "curve.png") as file:
            figure.savefig(file, format="png", dpi=120)

    def close(self) -> None:
        """End the bar's line and flush the logger."""
        self._bar.close()
        if self._logger is not None:
            self._logger.close()


def _as_text(name: str) -> str:
    """A column's name, which may hold a user's text, in a form that no spreadsheet takes for a formula."""
    printable = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in name
    )
    return f"'{printable}" if printable.lstrip().startswith(("=", "+", "-", "@")) else printable


def _open_logger(config: RunConfig, folder: Path) -> Logger | None:
    if config.logger is None:
        return None
    wandb: dict[str, Any] = {"project": "tdobjectives", "config": config.to_json(), "log_env_packages": False}
    try:
        return get_logger(
            config.logger, str(folder / config.logger), folder.resolve().name, wandb_kwargs=wandb
        )
    except Exception as error:  # each logger has errors of its own, such as a missing login
        raise RunError(f"--logger {config.logger} did not start: {' '.join(str(error).split())}") from error
