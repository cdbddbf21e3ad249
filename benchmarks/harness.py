"""What the benchmarks share: their options, timing in turns, and the table of ratios."""

import argparse
import ctypes
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

_table: Path | None = None
_holds_bars, _clock = True, time.perf_counter


@dataclass(frozen=True)
class Ratio:
    """How many times better ours is: the median over the rounds, and the quartiles."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options of every benchmark. Add your own, then call `options`."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--device", type=torch.device, default="cpu")
    made.add_argument("--threads", type=int, default=1, help="for both sides")
    made.add_argument("--table", type=Path, help="a Markdown file that gets each row too")
    made.add_argument("--no-bars", action="store_true", help="for sizes that the bars were not set for")
    made.add_argument("--cpu-time", action="store_true", help="for one thread on a machine that is not idle")
    return made


def options(made: argparse.ArgumentParser) -> argparse.Namespace:
    global _table, _holds_bars, _clock
    args = made.parse_args()
    _table, _holds_bars = args.table, not args.no_bars
    _clock = time.process_time if args.cpu_time else time.perf_counter
    if args.device.type == "cuda" and not torch.cuda.is_available():
        made.error("--device cuda: torch sees no CUDA device")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    return args


def now() -> float:
    return _clock()


def share_cores(count: int) -> None:
    """Keep this thread, and those that it starts, on `count` cores, beginning with the one that it is on.

    JAX and EnvPool have threads of their own, and a shared host's cores differ in speed.
    """
    if hasattr(os, "sched_setaffinity"):
        here = ctypes.CDLL(None).sched_getcpu()
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0), key=lambda core: core != here)[:count])


def in_turns(
    sides: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int = 15,
    seconds: float = 0.05,
) -> dict[str, list[float]]:
    """Seconds per call of each side in each round.

    Taking turns lets a busy machine slow all sides alike. A turn repeats its call for about `seconds`.
    """

    def timed(call: Callable[[], object], repeats: int) -> float:
        start = now()
        for _ in range(repeats):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (now() - start) / repeats

    repeats = {}
    for name, call in sides.items():
        once = timed(call, 1)  # warms up, too
        repeats[name] = max(1, round(seconds / timed(call, 3))) if once < seconds else 1
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            times[name].append(timed(sides[name], repeats[name]))
    return times


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most memory that the call's tensors hold at once, its gradients included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(
        (e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


def ratio(peer: list[float], ours: list[float]) -> Ratio:
    """The peer's cost over ours, round by round."""
    each = [theirs / mine for theirs, mine in zip(peer, ours, strict=True)]
    low, median, high = statistics.quantiles(each, method="inclusive") if len(each) > 1 else each * 3
    return Ratio(median, low, high)


def report(work: str, peer: str, found: Ratio, bar: float | None = None, note: str = "") -> bool:
    """Print one row, and say whether it meets its bar."""
    bar = bar if _holds_bars else None
    met = bar is None or found.median >= bar
    verdict = "" if bar is None else f"bar {bar:g}x {'met' if met else 'MISSED'}"
    print(f"{work:<50} {peer:<26} {found!s:<26} {verdict:<16} {note}".rstrip(), flush=True)
    if _table is not None:
        add_row(_table, work, peer, str(found), verdict, note)
    return met


def add_row(table: Path, *cells: str) -> None:
    with table.open("a") as file:
        print("|", " | ".join(cell.replace("|", r"\|") for cell in cells), "|", file=file)


def milliseconds(times: Mapping[str, list[float]]) -> str:
    return ", ".join(f"{name} {statistics.median(each) * 1e3:.3g} ms" for name, each in times.items())
