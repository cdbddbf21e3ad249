"""Whole PPO training in steady state, against Stable-Baselines3 and stock TorchRL.

A turn is one iteration: 2048 frames from 8 environments, then 10 epochs in minibatches of 64. Ours is the
shipped recipe, with its normalisers and its run folder; the peers are spared both.
"""

import contextlib
import dataclasses
import logging
import os
import queue
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import ppo_peers
from plain_ppo import PLAIN

from objectives.recipes.ppo import PPOConfig, loop
from objectives.recipes.run import Run

SETTINGS = PLAIN | {"num_envs": 8, "frames_per_batch": 2048, "epochs": 10, "minibatch_size": 64, "lr": 3e-4}
VARIANTS = {"default": {}, "--compile": {"compile": True}, "--no-trace": {"trace": False}}
BARS = {"CartPole-v1": 2.0, "HalfCheetah-v5": 2.5, "Walker2d-v5": 2.5}


class Enough(Exception):
    pass


@contextlib.contextmanager
def recipe_iteration(config: PPOConfig) -> Iterator[Callable[[], object]]:
    """Give a call that runs one iteration of `train`, which waits in a thread between the calls."""
    orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
    results: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    class PausingRun(Run):
        def log(self, metrics: Mapping[str, Any]) -> None:
            super().log(metrics)
            results.put(None)
            if not orders.get():
                raise Enough

    def train() -> None:
        try:
            loop.train(config)
        except Exception as error:
            results.put(error)

    def wait() -> None:
        if error := results.get():
            raise error

    thread = threading.Thread(target=train, daemon=True)
    with mock.patch.object(loop, "Run", PausingRun):
        thread.start()
        wait()  # the first iteration, which traces and compiles
    try:
        yield lambda: (orders.put(True), wait())
    finally:
        orders.put(False)
        thread.join()


def share_cores(count: int) -> None:
    """Keep this thread, and those it starts, on the same cores.

    The recipe has a thread of its own, and a shared host's cores differ in speed from minute to minute.
    """
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def compare(env: str, args: Any, scratch: Path) -> bool:
    machine = {"device": str(args.device), "threads": args.threads}
    config = PPOConfig(env=env, frames=10**9, eval_episodes=1, progress=False, **machine, **SETTINGS)
    ppo_peers.check_sb3(config)
    sides = {"SB3": ppo_peers.sb3_iteration(config), "TorchRL": ppo_peers.torchrl_iteration(config)}
    with contextlib.ExitStack() as running:
        start_up = {}
        for name in args.variants:
            start = time.perf_counter()
            variant = dataclasses.replace(config, out=scratch / env / name, **VARIANTS[name])
            sides[name] = running.enter_context(recipe_iteration(variant))
            start_up[name] = time.perf_counter() - start
        times = harness.in_turns(sides, args.device, rounds=args.rounds)
    speed = {name: config.frames_per_batch / statistics.median(each) for name, each in times.items()}
    met = True
    for name in args.variants:
        for peer in ("SB3", "TorchRL"):
            bar = BARS[env] if peer == "SB3" and name != "--no-trace" else None
            note = f"{speed[name]:.0f} against {speed[peer]:.0f} frames/s; start-up {start_up[name]:.0f} s"
            found = harness.ratio(times[peer], times[name])
            met &= harness.report(f"PPO training, {env}, {name}", peer, found, bar, note)
    return met


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--envs", nargs="+", choices=BARS, default=list(BARS))
    parser.add_argument(
        "--skip-compile", action="store_true", help="it takes a minute or so for each environment"
    )
    args = harness.options(parser)
    if args.device.type == "cpu":
        share_cores(args.threads)
    args.variants = [name for name in VARIANTS if not (args.skip_compile and name == "--compile")]
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="stable_baselines3|torchrl")
    with tempfile.TemporaryDirectory() as scratch:
        met = [compare(env, args, Path(scratch)) for env in args.envs]
    raise SystemExit(0 if all(met) else 1)
