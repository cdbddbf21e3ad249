"""Tiny runs of the recipe, and environments that misbehave or keep a pace."""

import csv
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np

from objectives.recipes.ppo import PPOConfig

ROOT = Path(__file__).parents[3]
TINY = {
    "frames": 192,
    "num_envs": 4,
    "frames_per_batch": 64,
    "minibatch_size": 32,
    "epochs": 2,
    "eval_episodes": 4,
}


def tiny(out, config_class=PPOConfig, **options):
    defaults = TINY | {"hidden": (8,), "device": "cpu", "progress": False, "trace": False}
    return config_class(out=out, **defaults | options)


def flags(**options):
    """The tiny run's sizes and these options, for the command line."""
    options = TINY | {"hidden": 8, "device": "cpu"} | options
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()] + ["--no-progress"]


def rows(folder):
    """The metrics, but for the clock."""
    with (Path(folder) / "metrics.csv").open() as file:
        return [
            {k: float(v) if v else None for k, v in row.items() if k != "seconds"}
            for row in csv.DictReader(file)
        ]


def wait_until(ready, complaint):
    deadline = time.monotonic() + 120
    while not ready():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.01)


class Faulty(gymnasium.Env):
    """Short episodes, and a fault at its 40th step, which is in the third tiny batch."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and self.fault == "Dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.steps == 40 and self.fault == "Raises":
            raise OSError("no robot")
        if self.steps == 41 and self.fault == "Blind":
            return np.full(2, np.inf), 0.0, False, False, {}
        reward = np.nan if self.steps == 40 and self.fault == "Nan" else float(action)
        return self.np_random.uniform(-1, 1, 2), reward, self.steps % 5 == 0, False, {}


class InRounds(Faulty):
    """Makes two workers collect in rounds, however late one starts: a batch each, then both wait.

    A round ends when the run in the folder that `RUN_FOLDER` names has logged its two batches.
    """

    def step(self, action):
        rounds_done = self.steps // (TINY["frames_per_batch"] // TINY["num_envs"])
        if rounds_done:
            table = Path(os.environ["RUN_FOLDER"]) / "metrics.csv"
            wait_until(
                lambda: table.read_text().count("\n") > 2 * rounds_done, "the other worker delivers nothing"
            )
        return super().step(action)


def faulty(fault):
    """The id of a `Faulty`. Its prefix makes Gymnasium import this module, also in a worker."""
    return f"{__name__}:{fault}-v0"


for name in ("Dies", "Nan", "Raises", "Blind"):
    gymnasium.register(f"{name}-v0", Faulty, kwargs={"fault": name})
gymnasium.register("InRounds-v0", InRounds, kwargs={"fault": None})
IN_ROUNDS = f"{__name__}:InRounds-v0"
