"""Whole PPO training in steady state, against Stable-Baselines3, SBX, Rejax and stock TorchRL.

A turn is one iteration: 2048 frames from 8 environments, then 10 epochs in minibatches of 64. Ours is the
shipped recipe, with its normalisers and its run folder; the peers are spared both.
"""

import argparse
import contextlib
import dataclasses
import io
import logging
import queue
import statistics
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import numpy as np
import ppo_peers
import torch
from plain_ppo import PLAIN
from ppo_peers import Trainer
from tensordict import TensorDict

from objectives.recipes.ppo import PPOConfig, loop
from objectives.recipes.run import Run

# Stable-Baselines3's defaults, spelt out so that no default of ours matters. The peers read them from here.
SETTINGS = PLAIN | {"num_envs": 8, "frames_per_batch": 2048, "epochs": 10, "minibatch_size": 64}
SETTINGS |= {"lr": 3e-4, "anneal_lr": False, "max_grad_norm": 0.5, "hidden": (64, 64), "activation": "tanh"}
SETTINGS |= {"gamma": 0.99, "clip": 0.2, "value_coef": 0.5, "entropy_coef": 0.0, "stop_kl": None}
VARIANTS = {"default": {}, "--compile": {"compile": True}, "--no-trace": {"trace": False}}
BARS = {  # each environment's peers
    "CartPole-v1": {"SB3": 2.0, "SBX": 1.9, "Rejax": None, "TorchRL": None},
    "Walker2d-v5": {"SB3": 2.1, "SBX": 1.4, "TorchRL": None},
    "Hopper-v5": {"SB3": 1.8, "SBX": None, "TorchRL": None},
    "envpool:Walker2d-v5": {"SB3": 2.3},
    "envpool:Hopper-v5": {"SB3": 2.3},
    "HalfCheetah-v5": {"SB3": 2.5, "SBX": None, "TorchRL": None},
}


class Enough(Exception):
    pass


@contextlib.contextmanager
def recipe_trainer(config: PPOConfig) -> Iterator[Trainer]:
    """Start `train` and run its first iteration. It waits in a thread between one iteration and the next."""
    orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
    results: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    held: dict[str, Any] = {}

    class PausingRun(Run):
        def start(self, *args: Any, shared: Mapping[str, Any], **more: Any) -> None:
            super().start(*args, shared=shared, **more)
            held.update(shared)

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

    @torch.no_grad()
    def act(observations: np.ndarray) -> np.ndarray:
        entries = TensorDict(observation=observations, batch_size=len(observations), device=config.device)
        held["policy"].choose(entries, explore=True)
        return entries["action"].numpy(force=True)

    thread = threading.Thread(target=train, daemon=True)
    with mock.patch.object(loop, "Run", PausingRun):
        thread.start()
        wait()  # the first iteration, which traces and compiles
    try:
        yield Trainer(lambda: (orders.put(True), wait()), act)
    finally:
        with contextlib.redirect_stderr(io.StringIO()):  # the run would say how to resume it
            orders.put(False)
            thread.join()


def configure(env: str, args: argparse.Namespace) -> PPOConfig:
    machine = {"device": str(args.device), "threads": args.threads}
    if env.startswith("envpool:"):
        machine["env_kwargs"] = {"num_threads": args.threads}
    return PPOConfig(env=env, frames=10**9, eval_episodes=0, progress=False, **machine, **SETTINGS)


def prepare(args: argparse.Namespace) -> None:
    if args.device.type == "cpu":
        harness.share_cores(args.threads)
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="stable_baselines3|torchrl")


def start_peer(name: str, config: PPOConfig, *, normalize: bool = False) -> Trainer:
    if name == "SB3":
        return ppo_peers.sb3_trainer(config, normalize=normalize)
    import ppo_jax  # only now, so that JAX sizes its pool of threads by the cores that it may use

    return {"SBX": ppo_jax.sbx_trainer, "Rejax": ppo_jax.rejax_trainer}[name](config, normalize=normalize)


def compare(env: str, args: argparse.Namespace, scratch: Path) -> bool:
    config, peers = configure(env, args), [peer for peer in BARS[env] if peer in args.peers]
    variants = ["default"] if env.startswith("envpool:") or args.default_only else list(VARIANTS)
    ppo_peers.check_sb3(config)
    sides = {
        peer: ppo_peers.torchrl_iteration(config) if peer == "TorchRL" else start_peer(peer, config).iterate
        for peer in peers
    }
    with contextlib.ExitStack() as running:
        start_up = {}
        for name in variants:
            start = harness.now()
            variant = dataclasses.replace(config, out=tempfile.mkdtemp(dir=scratch), **VARIANTS[name])
            sides[name] = running.enter_context(recipe_trainer(variant)).iterate
            start_up[name] = harness.now() - start
        times = harness.in_turns(sides, args.device, rounds=args.rounds, seconds=0)
    cost = {name: 1e6 * statistics.median(each) / config.frames_per_batch for name, each in times.items()}
    met = True
    for name in variants:
        for peer in peers if name == "default" else peers[:1]:
            bar = None if name == "--no-trace" else BARS[env][peer]
            note = f"{cost[name]:.0f} against {cost[peer]:.0f} µs a frame; start-up {start_up[name]:.0f} s"
            found = harness.ratio(times[peer], times[name])
            met &= harness.report(f"PPO training, {env}, {name}", peer, found, bar, note)
    return met


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--envs", nargs="+", choices=BARS, default=list(BARS))
    parser.add_argument("--peers", nargs="+", choices=BARS["CartPole-v1"], default=list(BARS["CartPole-v1"]))
    parser.add_argument("--default-only", action="store_true", help="leave out --compile and --no-trace")
    args = harness.options(parser)
    prepare(args)
    with tempfile.TemporaryDirectory() as scratch:
        met = [compare(env, args, Path(scratch)) for env in args.envs]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
