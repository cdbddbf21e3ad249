"""The time that PPO needs to reach a return of 475 on CartPole, against Stable-Baselines3, SBX and Rejax.

A fast frame is of use only if it teaches as much. All sides have the settings of `ppo_training.py`, and here
all normalise observations and rewards. After each iteration the clock stops, and the policy plays 32 episodes
of Gymnasium's task with sampled actions.
"""

import contextlib
import dataclasses
import math
import statistics
import tempfile
from typing import NamedTuple

import gymnasium
import harness
import numpy as np
import ppo_training
from ppo_peers import Trainer

from objectives.recipes.ppo import PPOConfig

TASK, GOAL, EPISODES = "CartPole-v1", 475, 32
PEERS = ("SB3", "SBX", "Rejax")


class Result(NamedTuple):
    frames: float  # infinite if the goal was not reached, and so are the seconds
    seconds: float
    start_up: float  # the part of the seconds that went to building and compiling
    frame: float  # the seconds for one frame


def mean_return(trainer: Trainer) -> float:
    env = gymnasium.make_vec(TASK, EPISODES, "vector_entry_point")
    observations, playing, total = env.reset(seed=0)[0], np.ones(EPISODES, dtype=bool), 0.0
    while playing.any():
        observations, rewards, ended, cut, _ = env.step(trainer.act(observations))
        total += rewards[playing].sum()
        playing &= ~(ended | cut)
    return total / EPISODES


def solve(side: str, config: PPOConfig, most_frames: int) -> Result:
    with contextlib.ExitStack() as running:
        start = harness.now()
        if side == "ours":
            config = dataclasses.replace(config, out=running.enter_context(tempfile.TemporaryDirectory()))
            trainer = running.enter_context(ppo_training.recipe_trainer(config))
        else:
            trainer = ppo_training.start_peer(side, config, normalize=True)
            trainer.iterate()
        times, is_solved = [harness.now() - start], False
        while not is_solved and len(times) * config.frames_per_batch < most_frames:
            start = harness.now()
            trainer.iterate()
            times.append(harness.now() - start)
            is_solved = mean_return(trainer) >= GOAL
    frames, seconds = (len(times) * config.frames_per_batch, sum(times)) if is_solved else (math.inf,) * 2
    steady = statistics.median(times[1:])
    return Result(frames, seconds, times[0] - steady, steady / config.frames_per_batch)


def describe(results: list[Result]) -> str:
    """Give the medians over the seeds, and the range of the seconds."""
    middle = Result(*map(statistics.median, zip(*results, strict=True)))
    seconds = sorted(result.seconds for result in results)
    return (
        f"{sum(map(math.isfinite, seconds))} of {len(results)} seeds reach {GOAL}, "
        f"in {middle.frames:,.0f} frames and {middle.seconds:.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f}), "
        f"with {middle.start_up:.1f} s of start-up and {1e6 * middle.frame:.0f} µs a frame"
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--frames", type=int, default=150_000, help="after which a seed has failed")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = harness.options(parser)
    ppo_training.prepare(args)
    config, results = ppo_training.configure(TASK, args), {side: [] for side in ("ours", *args.peers)}
    for side in results:  # so that no seed pays for an import
        solve(side, dataclasses.replace(config, frames_per_batch=64, epochs=1), 128)
    for seed in range(args.seeds):
        for side, own in results.items():
            own.append(solve(side, dataclasses.replace(config, seed=seed), args.frames))
    for side, own in results.items():
        print(f"PPO on {TASK}, {side + ':':<6} {describe(own)}", flush=True)


if __name__ == "__main__":
    main()
