"""``objectives plot``: the curves of several runs in one picture."""

import collections
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from objectives._utils.extras import require
from objectives.recipes.run.errors import RunError
from objectives.recipes.run.files import atomic_write
from objectives.recipes.run.folder import read_options

# Runs that differ only in these options learn alike.
_IGNORED = {"seed", "out", "format", "device", "sampler_device", "threads", "logger", "progress"}
_IGNORED |= {"checkpoint_seconds", "rank_timeout", "ray_address", "eval_every", "eval_episodes"}
_POINTS = 100


def plot(
    folders: Sequence[str | Path], out: str | Path = "curves.png", *, column: str | None = None
) -> dict[str, Any]:
    """Draw a panel for each task. Runs that differ only in their seed are one curve, with their range.

    Args:
        out: The picture. Its suffix chooses the format.
        column: Of ``metrics.csv``. By default the training return, or GRPO's reward.

    Returns:
        ``out``, and ``curves``, which lists each curve's task, label and runs.
    """
    out, panels = Path(out).expanduser(), collections.defaultdict[str, list[tuple[dict, list[Path]]]](list)
    for folder in {Path(each).expanduser().resolve(): Path(each).expanduser() for each in folders}.values():
        options = {name: value for name, value in read_options(folder).items() if name not in _IGNORED}
        groups = panels[Path(str(options.get("env") or options.get("data") or options.get("recipe"))).name]
        if (runs := next((runs for alike, runs in groups if alike == options), None)) is None:
            groups.append((options, runs := []))
        runs.append(folder)

    across = min(len(panels), 2)
    down, curves = -(-len(panels) // across), []
    figure = require("matplotlib.figure", "train").Figure(
        figsize=(6 * across, 3.6 * down), layout="constrained"
    )
    if (kind := out.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise RunError(f"--out must name a picture, such as curves.png or curves.svg, but is {out}.")
    for place, (task, groups) in enumerate(panels.items(), 1):
        axes, labels = figure.add_subplot(down, across, place), []
        for options, runs in groups:
            x, y = (
                ("frames", column or "return") if "frames" in options else ("iteration", column or "reward")
            )
            _draw(axes, [_read(folder, x, y) for folder in runs])
            own = [f"{k}={v}" for k, v in options.items() if any(other.get(k) != v for other, _ in groups)]
            name = ", ".join(own) if 0 < len(own) <= 3 else runs[0].resolve().name
            labels.append(
                name if len(runs) == 1 else f"{name}, {len(runs)} runs" if own else f"{len(runs)} runs"
            )
            curves.append({"task": task, "label": labels[-1], "runs": list(map(str, runs))})
        axes.set(title=task, xlabel=x, ylabel=y)
        axes.grid(alpha=0.3)
        for text in [axes.title, axes.yaxis.label, *axes.legend(list(axes.lines), labels).get_texts()]:
            text.set_parse_math(False)  # a name may hold dollar signs
    with atomic_write(out) as file:
        figure.savefig(file, format=kind, dpi=100)
    return {"out": str(out), "curves": curves}


def _read(folder: Path, x: str, y: str) -> np.ndarray:
    """Return a run's x and y as two rows. Neighbours are averaged, so that at most 100 points remain."""
    path = folder / "metrics.csv"
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            table = csv.DictReader(file)
            points = np.array([(row[x], row[y]) for row in table if row.get(x) and row.get(y)], dtype=float)
            if not len(points):
                raise RunError(
                    f"{path} has no value of {y!r}. Its columns are {', '.join(table.fieldnames or ())}."
                )
    except (OSError, ValueError) as error:
        raise RunError(f"cannot read {path}: {error}") from error
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _POINTS))]).T


def _draw(axes: Any, runs: list[np.ndarray]) -> None:
    """Draw only the stretch that all runs cover, or the mean would jump where one ends."""
    grid = np.unique(
        np.concatenate([x for x, _ in runs]).clip(max(x[0] for x, _ in runs), min(x[-1] for x, _ in runs))
    )
    values = np.array([np.interp(grid, x, y) for x, y in runs])
    (line,) = axes.plot(grid, values.mean(0), marker="." if len(grid) < 20 else "")
    axes.fill_between(grid, values.min(0), values.max(0), color=line.get_color(), alpha=0.25, linewidth=0)
