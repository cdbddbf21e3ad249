"""Reproduce CleanRL's published PPO returns, and compare clipping the joint ratio with clipping each head.

Each run keeps its folder, so the script can be stopped and started again, and finished runs are not repeated.
It prints the tables of docs/results.md, draws their curves, and exits with 1 if a return falls short.
"""

import argparse
import contextlib
import csv
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import per_head_clip
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from objectives.recipes.ppo import PPOConfig, loop, train
from objectives.recipes.run import RunError

# CleanRL halves the squared error before it applies its coefficient of 0.5.
SHARED = {"clip": 0.2, "value_clip": 0.2, "value_coef": 0.25, "max_grad_norm": 0.5, "eval_episodes": 10}
CLASSIC = SHARED | {"frames": 500_000, "num_envs": 4, "frames_per_batch": 512, "minibatch_size": 128}
CLASSIC |= {"epochs": 4, "lr": 2.5e-4, "entropy_coef": 0.01}
CLASSIC |= {"normalize_observations": False, "normalize_rewards": False}
MUJOCO = SHARED | {"frames": 1_000_000, "num_envs": 1, "frames_per_batch": 2048, "minibatch_size": 64}
MUJOCO |= {"epochs": 10, "lr": 3e-4}
EPISODES = 100


@dataclass(frozen=True)
class Experiment:
    name: str
    options: dict[str, Any]
    seeds: range
    published: tuple[float, float] | None = None  # mean and deviation

    def finished(self, root: Path) -> list[Path]:
        folders = [root / self.name / f"seed-{seed}" for seed in self.seeds]
        return [folder for folder in folders if (folder / "summary.json").exists()]


PUBLISHED = [
    Experiment(env, {"env": env, **options}, range(1, 4), published)
    for env, options, published in [
        ("CartPole-v1", CLASSIC, (490.04, 6.12)),
        ("Acrobot-v1", CLASSIC, (-86.36, 1.32)),
        ("HalfCheetah-v4", MUJOCO, (1442.64, 46.03)),
        ("Hopper-v4", MUJOCO, (2382.86, 271.74)),
    ]
]
CLIPPING = [Experiment(name, {"eval_episodes": 1000}, range(1, 6)) for name in ("joint", "per-head")]


def run(experiment: Experiment, seed: int, root: Path, device: str) -> None:
    folder = root / experiment.name / f"seed-{seed}"
    if (folder / "summary.json").exists():
        return
    print(f"{experiment.name}, seed {seed}", flush=True)
    config = PPOConfig(out=folder, seed=seed, device=device, **experiment.options)
    variant = mock.patch.object(loop, "build_loss", per_head_clip.build_loss)
    with variant if experiment.name == "per-head" else contextlib.nullcontext():
        train(config, resume=(folder / "config.json").exists())


def column(folder: Path, name: str) -> np.ndarray:
    with (folder / "metrics.csv").open(newline="") as file:
        return np.array([float(row[name] or 0) for row in csv.DictReader(file)])


def recent_return(folder: Path) -> np.ndarray:
    """At each iteration, the mean return of the last 100 episodes.

    The table has a mean for each iteration, so the oldest of those episodes stand in with their iteration's
    mean.
    """
    episodes = column(folder, "episodes")
    counts = np.concatenate([[0], episodes.cumsum()])
    totals = np.concatenate([[0], (episodes * column(folder, "return")).cumsum()])
    before = np.maximum(counts - EPISODES, 0)
    with np.errstate(invalid="ignore"):
        return ((totals - np.interp(before, counts, totals)) / (counts - before))[1:]


def spread(values: list[float], digits: int = 2) -> str:
    if len(values) < 2:
        return f"{values[0]:.{digits}f}" if values else "not run"
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def print_published(root: Path) -> bool:
    """Say whether every environment has all its seeds, and reaches the published mean less one deviation."""
    print("\n| environment | frames | CleanRL | bar | ours | by seed | |\n|---|---|---|---|---|---|---|")
    verdicts = []
    for experiment in PUBLISHED:
        (mean, deviation), ours = (
            experiment.published,
            [recent_return(f)[-1] for f in experiment.finished(root)],
        )
        if len(ours) < len(experiment.seeds):
            verdicts.append("unfinished")
        else:
            verdicts.append("met" if np.mean(ours) >= mean - deviation else "MISSED")
        cells = [experiment.name, f"{experiment.options['frames']:,}", f"{mean} ± {deviation}"]
        cells += [f"{mean - deviation:.2f}", spread(ours), ", ".join(f"{x:.1f}" for x in ours), verdicts[-1]]
        print("| " + " | ".join(cells) + " |")
    return set(verdicts) == {"met"}


def print_clipping(root: Path) -> None:
    print(
        "\n| clip | seeds | `eval_return` | mean training return | mean `kl_approx` |\n|---|---|---|---|---|"
    )
    for experiment in CLIPPING:
        folders = experiment.finished(root)
        final = [json.loads((folder / "summary.json").read_text())["eval_return"] for folder in folders]
        area, drift = (
            [column(folder, name).mean() for folder in folders] for name in ("return", "kl_approx")
        )
        print(
            f"| {experiment.name} | {len(folders)} | {spread(final)} | {spread(area)} | {spread(drift, 3)} |"
        )


def draw(axes: Axes, experiment: Experiment, root: Path, label: str) -> None:
    """The mean over the seeds, and the range between the worst and the best."""
    axes.set(xlabel="thousands of frames", ylabel=f"return, last {EPISODES} episodes")
    axes.grid(True, alpha=0.3)
    if folders := experiment.finished(root):
        frames, curves = column(folders[0], "frames") / 1000, np.stack([recent_return(f) for f in folders])
        axes.plot(frames, curves.mean(0), label=f"{label}, {len(folders)} of {len(experiment.seeds)} seeds")
        axes.fill_between(frames, curves.min(0), curves.max(0), alpha=0.25)
    if experiment.published is not None:
        mean, deviation = experiment.published
        axes.axhspan(mean - deviation, mean + deviation, color="grey", alpha=0.4, label="CleanRL, at the end")
    if folders or experiment.published is not None:
        axes.legend(loc="lower right")


def draw_all(root: Path, plots: Path) -> None:
    plots.mkdir(parents=True, exist_ok=True)
    shown = [experiment for experiment in PUBLISHED if experiment.finished(root)]
    rows = max(1, (len(shown) + 1) // 2)
    figure = Figure(figsize=(9, 3 * rows), layout="constrained")
    for place, experiment in enumerate(shown, start=1):
        draw(figure.add_subplot(rows, 2, place, title=experiment.name), experiment, root, "ours")
    figure.savefig(plots / "reproduction.png", dpi=100)
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for experiment in CLIPPING:
        draw(axes, experiment, root, f"{experiment.name} clip")
    figure.savefig(plots / "clipping.png", dpi=100)


def main() -> int:
    experiments = {experiment.name: experiment for experiment in [*PUBLISHED, *CLIPPING]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--plots", type=Path, help="where to draw the curves; by default in --out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--only", nargs="*", choices=experiments, default=experiments, help="none: only report"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)  # the networks are too small for more
    for name in args.only:
        for seed in experiments[name].seeds:
            run(experiments[name], seed, args.out, args.device)
    met = print_published(args.out)
    print_clipping(args.out)
    draw_all(args.out, args.plots or args.out)
    return 0 if met else 1


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except RunError as error:
        raise SystemExit(str(error)) from None
