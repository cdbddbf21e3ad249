"""Runs `objectives train grpo` on several seeds, and reports accuracy, time and memory.

A model that is cut off scores little, and gains much by learning to be brief. So the bar is set against the
untrained model with enough tokens to finish. Options that this script does not know go to the command.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

LEAST_GAIN, ENOUGH_TOKENS = 0.2, 256


def last_digits(folder: Path) -> list[str]:
    """Write a task that the default model gets wrong however long it may answer. Returns its options."""
    numbers = random.Random(0).sample(range(100_000, 1_000_000), 1000)
    rows = [{"prompt": f"What is the last digit of {n}?", "answer": n % 10} for n in numbers]
    (path := folder / "last_digits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--data", str(path), "--max-new-tokens", "16"]


def untrained_accuracy(options: list[str], answers: Path) -> float:
    import tyro

    from objectives.recipes.grpo import Evaluation, GRPOConfig, LanguageModel, load_reward, load_task
    from objectives.recipes.run import choose_device

    config = tyro.cli(GRPOConfig, args=[*options, "--max-new-tokens", str(ENOUGH_TOKENS)])
    model = LanguageModel(config, choose_device(config.device))
    accuracy = Evaluation(model, load_task(config).held_out, load_reward(config.reward)).measure(answers)
    cut_off = sum(json.loads(line)["overlong"] for line in answers.read_bytes().splitlines())
    print(f"untrained, with {ENOUGH_TOKENS} tokens: accuracy {accuracy:.3f}, {cut_off} answers cut off")
    return accuracy


def trained_accuracy(seed: int, out: Path, options: list[str]) -> float:
    command = [sys.executable, "-m", "objectives", "train", "grpo", "--seed", str(seed), "--out", str(out)]
    process = subprocess.Popen([*command, "--no-progress", *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"seed {seed} failed")
    summary = json.loads((out / "summary.json").read_text())
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(
        f"seed {seed}: accuracy {summary['eval_return_before']:.3f} -> {summary['eval_return']:.3f}, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, peak {gigabytes:.2f} GB",
        flush=True,
    )
    return summary["eval_return"]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--task", choices=["digits", "sums"], default="digits", help="the sums have no bar")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1])
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        options = [*(last_digits(folder) if args.task == "digits" else []), *options]
        scores = [trained_accuracy(seed, folder / f"seed-{seed}", options) for seed in args.seeds]
        # Last, since a child's peak memory begins at that of its parent.
        bar = untrained_accuracy(options, folder / "untrained.jsonl") + LEAST_GAIN
    if args.task == "sums":
        return True
    met = all(score >= bar for score in scores)
    print(f"the bar of {bar:.3f} is {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
