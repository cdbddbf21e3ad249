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
PACKAGES = ("tdobjectives", "torch", "tensordict", "torchrl", "transformers", "trl")


class Job(NamedTuple):
    name: str
    arguments: list[str]
    seconds: float


def jobs(gigabytes: int, table: Path) -> list[Job]:
    def benchmark(name: str, seconds: float, options: str) -> Job:
        script = [f"benchmarks/{name}.py", "--device", "cuda", "--table", str(table)]
        return Job(name, [*script, *options.split()], seconds)

    tests = "-m pytest tests/device --device cuda -q -n 4 --tb=short -rf --disable-warnings"
    units = max(gigabytes // 5, 1)
    return [
        Job("device tests", tests.split(), 200),
        benchmark("token_log_probs", 80, f"--size large --rows {units} --rounds 3"),
        benchmark("gae", 30, f"--shapes 4096x32 {4096 * units}x32 {256 * units}x1024"),
        benchmark("ppo_loss", 80, f"--rows {16_384 * units}"),
        benchmark("grpo_step", 120, f"--random-model --bf16 --prompts {4 * math.ceil(units / 4)} --rounds 1"),
        benchmark("ppo_training", 70, "--skip-compile --rounds 3"),
    ]


def run(job: Job, table: Path) -> bool:
    """Add the job's own row to the table, and keep its whole output beside it."""
    log, start = table.with_suffix(f".{job.name.replace(' ', '_')}.log"), time.perf_counter()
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


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu.md", help="the table's file")
    table = parser.parse_args().out.resolve()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. Without one, run make test-device.")
    gpu = torch.cuda.get_device_properties(0)
    gigabytes = gpu.total_memory // 2**30
    begin(table, f"{torch.cuda.device_count()} x {gpu.name}, {gigabytes} GB, CUDA {torch.version.cuda}")
    passed = [run(job, table) for job in jobs(gigabytes, table)]
    print(f"{table.read_text()}\nThis is in {table}, beside each job's output.")
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
