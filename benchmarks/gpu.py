"""All that needs a real GPU, offline and in ten minutes: the device tests, and the benchmarks at its size.

It writes one Markdown table. A job that fails or runs out of time becomes a row, and the others go on.
"""

import argparse
import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import harness
import torch

ROOT = Path(__file__).parents[1]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
SECONDS = 580  # for all jobs together
PACKAGES = ("tdobjectives", "torch", "tensordict", "torchrl", "transformers", "trl")


class Job(NamedTuple):
    name: str
    arguments: list[str]
    seconds: float


def jobs(gigabytes: int | None, table: Path) -> list[Job]:
    """The jobs for a GPU with this much memory. None gives the same jobs, small and without a GPU."""
    is_small, units = gigabytes is None, max((gigabytes or 0) // 5, 1)

    def benchmark(name: str, script: str, seconds: float, always: str, full: str, small: str) -> Job:
        sizes = f"--device cpu --no-bars {small}" if is_small else f"--device cuda {full}"
        options = ["--table", str(table), *always.split(), *sizes.split()]
        return Job(name, [f"benchmarks/{script}.py", *options], seconds)

    tests = "-m pytest tests/device -q --tb=short -rf --disable-warnings --device "
    update = "--rounds 5", "--rounds 1 --rows 8"
    return [
        Job("device-tests", (tests + ("standin" if is_small else "cuda -n 4")).split(), 240),
        benchmark("cuda-graph", "ppo_update", 120, "--eager-peer --ours trace trace-compiled", *update),
        benchmark("replay-buffer", "ppo_update", 60, "--eager-peer --buffer --ours trace eager", *update),
        benchmark(
            "token-log-probs",
            "token_log_probs",
            80,
            "",
            f"--size large --rows {units} --rounds 3",
            "--size small --rows 1 --rounds 1",
        ),
        benchmark(
            "gae", "gae", 30, "", f"--shapes 4096x32 {4096 * units}x32 {256 * units}x1024", "--shapes 64x32"
        ),
        benchmark(
            "grpo-step",
            "grpo_step",
            120,
            "--bf16 --rounds 1",
            f"--random-model 135M --prompts {4 * math.ceil(units / 4)}",
            "--random-model tiny --prompts 1 --new-tokens 4",
        ),
        benchmark(
            "ppo-training",
            "ppo_training",
            70,
            "--default-only --peers SB3 TorchRL --envs CartPole-v1 Walker2d-v5",
            "--rounds 3",
            "--rounds 1",
        ),
        benchmark(
            "ppo-loss", "ppo_loss", 150, "", f"--rows {16_384 * units} --rounds 15", "--rows 8 --rounds 1"
        ),
    ]


def run(job: Job, table: Path) -> bool:
    """Add the job's own row to the table, and keep its whole output beside it."""
    log, start = table.with_suffix(f".{job.name}.log"), time.perf_counter()
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": subprocess.STDOUT, "start_new_session": True}
        process = subprocess.Popen(
            [sys.executable, *job.arguments], cwd=ROOT, env=os.environ | OFFLINE, **streams
        )
        try:
            verdict = "FAILED" if process.wait(job.seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    told = [line for line in lines if line.startswith("FAILED ")][:10] + lines[-1:]
    is_in_table = "--table" in job.arguments and verdict == "passed"
    note = [f"{time.perf_counter() - start:.0f} s", *([] if is_in_table else told)]
    harness.add_row(table, job.name, "", "", verdict, "; ".join(note))
    print(f"{job.name}: {verdict}", file=sys.stderr, flush=True)
    return verdict == "passed"


def begin(table: Path, machine: str) -> None:
    table.parent.mkdir(parents=True, exist_ok=True)
    table.write_text(f"{machine}; {', '.join(f'{name} {version(name)}' for name in PACKAGES)}\n\n")
    harness.add_row(table, "work", "peer", "ratio", "verdict", "note")
    harness.add_row(table, *["---"] * 5)


def run_all(chosen: list[Job], table: Path, seconds: float) -> bool:
    """Run the jobs in order, and stop each at its own limit or when `seconds` have passed in all."""
    end, passed = time.monotonic() + seconds, []
    for job in chosen:
        passed.append(run(job._replace(seconds=min(job.seconds, end - time.monotonic())), table))
    return all(passed)


def main() -> bool:
    names = [job.name for job in jobs(None, Path())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu.md", help="the table's file")
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--no-limits", action="store_true", help="let each job run to its end")
    parser.add_argument("--small", action="store_true", help="try the jobs on the CPU and the stand-in")
    args = parser.parse_args()
    table, gigabytes = args.out.resolve(), None
    if args.small:
        begin(table, "No GPU, at sizes too small to compare")
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. Without one, pass --small.")
    else:
        gpu = torch.cuda.get_device_properties(0)
        gigabytes = gpu.total_memory // 2**30
        begin(table, f"{torch.cuda.device_count()} x {gpu.name}, {gigabytes} GB, CUDA {torch.version.cuda}")
    chosen = [job for job in jobs(gigabytes, table) if job.name in args.jobs]
    if args.small or args.no_limits:
        passed = run_all([job._replace(seconds=math.inf) for job in chosen], table, math.inf)
    else:
        passed = run_all(chosen, table, SECONDS)
    print(f"{table.read_text()}\nThis is in {table}, beside each job's output.")
    return passed


if __name__ == "__main__":
    sys.exit(not main())
