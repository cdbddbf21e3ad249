"""Hold the command's defaults to Tianshou's published returns, and compare two kinds of clipping.

Each run keeps its folder, so the script can be stopped and started again, and finished runs are not repeated.
It prints the tables of docs/results.md, draws their curves, and exits with 1 if a return falls short.
"""

import argparse
import contextlib
import csv
import json
import statistics
import sys
from pathlib import Path
from unittest import mock

import per_head_clip
from plain_ppo import PLAIN

from objectives.recipes.ppo import PPOConfig, loop, train
from objectives.recipes.run import RunError
from objectives.recipes.run.plot import plot

PUBLISHED = {"Walker2d-v4": 3589, "HalfCheetah-v4": 5784, "Hopper-v4": 2609, "Ant-v4": 3258}
CLIPS = ("joint", "per-head")
EXPERIMENTS = {env: ({"env": env, "frames": 1_000_000}, range(3)) for env in PUBLISHED}
EXPERIMENTS |= {name: (PLAIN | {"eval_episodes": 1000}, range(1, 6)) for name in CLIPS}


def run(name: str, root: Path, device: str) -> None:
    options, seeds = EXPERIMENTS[name]
    variant = mock.patch.object(loop, "build_loss", per_head_clip.build_loss)
    for seed in seeds:
        if not ((folder := root / name / f"seed-{seed}") / "summary.json").exists():
            print(f"{name}, seed {seed}", flush=True)
            config = PPOConfig(out=folder, seed=seed, device=device, threads=1, **options)
            with variant if name == "per-head" else contextlib.nullcontext():
                train(config, resume=(folder / "config.json").exists())


def finished(name: str, root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob(f"{name}/seed-*/summary.json"))


def last_returns(folders: list[Path]) -> list[float]:
    return [json.loads((folder / "summary.json").read_text())["eval_return"] for folder in folders]


def mean_of(folder: Path, column: str) -> float:
    with (folder / "metrics.csv").open(newline="") as file:
        return statistics.mean(float(row[column] or 0) for row in csv.DictReader(file))


def spread(values: list[float], digits: int = 2) -> str:
    if len(values) < 2:
        return f"{values[0]:.{digits}f}" if values else "not run"
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def report(root: Path, plots: Path) -> bool:
    """Say whether every task has all its seeds, and their mean reaches the published return."""
    print("\n| task | Tianshou | ours | by seed | |\n|---|---|---|---|---|")
    verdicts = []
    for env, published in PUBLISHED.items():
        ours = last_returns(finished(env, root))
        is_whole = len(ours) == len(EXPERIMENTS[env][1])
        verdicts.append(
            "unfinished" if not is_whole else "met" if statistics.mean(ours) >= published else "MISSED"
        )
        each = ", ".join(f"{x:.0f}" for x in ours)
        print(f"| {env} | {published} | {spread(ours, 0)} | {each} | {verdicts[-1]} |")
    print(
        "\n| clip | seeds | `eval_return` | mean training return | mean `kl_approx` |\n|---|---|---|---|---|"
    )
    for name in CLIPS:
        folders = finished(name, root)
        area, drift = ([mean_of(folder, column) for folder in folders] for column in ("return", "kl_approx"))
        cells = spread(last_returns(folders)), spread(area), spread(drift, 3)
        print(f"| {name} | {len(folders)} | {' | '.join(cells)} |")
    if folders := [folder for env in PUBLISHED for folder in finished(env, root)]:
        plot(folders, plots / "mujoco.png")
    return set(verdicts) == {"met"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--plots", type=Path, help="where to draw the curves; by default in --out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--only", nargs="*", choices=EXPERIMENTS, default=EXPERIMENTS, help="none: only report"
    )
    args = parser.parse_args()
    try:
        for name in args.only:
            run(name, args.out, args.device)
        sys.exit(0 if report(args.out, args.plots or args.out) else 1)
    except RunError as error:
        sys.exit(str(error))
