"""Runs `objectives train grpo` on several seeds, and reports the gain in accuracy, the time and the memory.

Options that this script does not know, such as --collector async, go to the command.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LEAST_GAIN, MOST_GIGABYTES = 0.3, 8


def run(seed: int, out: Path, options: list[str]) -> bool:
    command = [sys.executable, "-m", "objectives", "train", "grpo", "--seed", str(seed), "--out", str(out)]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--no-progress", *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        return False
    summary = json.loads((out / "summary.json").read_text())
    before, after = summary["eval_return_before"], summary["eval_return"]
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    cpu = usage.ru_utime + usage.ru_stime
    met = after - before >= LEAST_GAIN and gigabytes < MOST_GIGABYTES
    print(
        f"seed {seed}: accuracy {before:.3f} -> {after:.3f}, {time.perf_counter() - start:.0f} s, "
        f"{cpu:.0f} s of CPU, peak {gigabytes:.1f} GB, {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = [run(seed, (args.keep or Path(scratch)) / f"seed-{seed}", options) for seed in args.seeds]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
