"""GAE or V-trace for steps that an older policy took?

Each rollout is held back for `--age` updates, as a worker's is. So runs need no workers, and repeat.
"""

import argparse
import collections
import csv
import dataclasses
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from plain_ppo import PLAIN
from tensordict import TensorDictBase

from objectives import GAE, Objective, VTrace
from objectives.recipes.ppo import PPOConfig, loop
from objectives.recipes.ppo.collection import LocalCollection

FRAMES = {"CartPole-v1": 30_000, "golf": 50_000}


class Delayed(LocalCollection):
    def __init__(self, config: PPOConfig, *others: Any) -> None:
        super().__init__(config, *others)
        self._age, self._waiting = config.workers, collections.deque[TensorDictBase]()

    def __next__(self) -> TensorDictBase:
        while len(self._waiting) <= self._age:
            self._waiting.append(super().__next__())
        return self._waiting.popleft()


def gae(config: PPOConfig, loss: Objective) -> GAE:
    return GAE(loss.critic_network, gamma=config.gamma, lmbda=config.gae_lambda)


def vtrace(config: PPOConfig, loss: Objective) -> VTrace:
    """The loss's `Correction` brings the step's own ratio."""
    layout = dataclasses.replace(loss.layout, old_log_prob="generation_log_prob")
    options = {"gamma": config.gamma, "max_c": config.gae_lambda, "weighted": False, "layout": layout}
    return VTrace(loss.actor_network, loss.critic_network, **options)


def mean_training_return(env: str, advantage: Any, seed: int, age: int) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(loop, "open_collection", Delayed),
        mock.patch.object(loop, "measure", lambda *_, **__: {}),
        mock.patch.object(loop, "build_advantage", advantage),
    ):
        options = PLAIN | {"collector": "async", "workers": age, "device": "cpu", "progress": False}
        loop.train(PPOConfig(env=env, frames=FRAMES[env], seed=seed, out=Path(folder), **options))
        with Path(folder, "metrics.csv").open() as file:
            return statistics.mean(float(row["return"]) for row in csv.DictReader(file) if row["return"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--age", type=int, default=2)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    for env in FRAMES:
        for advantage in (gae, vtrace):
            found = [mean_training_return(env, advantage, seed, args.age) for seed in args.seeds]
            print(env, advantage.__name__, *(f"{each:.2f}" for each in found), flush=True)
