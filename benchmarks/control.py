"""Masks, pixels and memory: the command beside Stable-Baselines3 and its contrib package, at equal frames.

Both sides get the same options, normalisers and encoder. Times are CPU seconds for building and training.
Afterwards each plays the same episodes with its likeliest actions. Every run prints one line of JSON.
"""

import argparse
import dataclasses
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from minatar.gym import BaseEnv
from plain_ppo import PLAIN
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from objectives.recipes.ppo import PPOConfig, load_policy, train

Player = Callable[[Any, gymnasium.Env, bool], Any]  # observation, environment, whether an episode begins


class CountForbidden(gymnasium.Wrapper):
    """Counts the actions that ``info["action_mask"]`` forbade, and shows that mask as the peer wants it."""

    count = 0

    def reset(self, **options: Any) -> Any:
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action: Any) -> Any:
        CountForbidden.count += not self.info["action_mask"][action]
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info

    def action_masks(self) -> np.ndarray:
        return self.info["action_mask"].astype(bool)


def taxi() -> gymnasium.Env:
    return CountForbidden(gymnasium.make("Taxi-v4"))


def breakout() -> gymnasium.Env:
    return BaseEnv("breakout", use_minimal_action_set=True)


def blind_cartpole() -> gymnasium.Env:
    """CartPole with both velocities hidden."""
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda x: x[::2], space)


# The options, and how many episodes measure the result.
_TAXI = {"lr": 0.004, "gamma": 0.95, "minibatch_size": 512, "normalize_observations": False}
TASKS: dict[str, tuple[dict[str, Any], int]] = {
    "taxi": ({"env": taxi, "frames": 120_000, "epochs": 4, "entropy_coef": 0.01, **_TAXI}, 500),
    "breakout": ({"env": breakout, "frames": 100_000, "epochs": 4, "entropy_coef": 0.01}, 100),
    "memory": ({"env": blind_cartpole, "frames": 30_000, "memory": "lstm", "epochs": 4}, 20),
    "no-memory": ({"env": blind_cartpole, "frames": 30_000, "epochs": 4}, 20),
}


def ours(config: PPOConfig) -> Player:
    with tempfile.TemporaryDirectory() as folder:
        train(dataclasses.replace(config, out=folder))
        policy = load_policy(folder)

    def play(observation: Any, env: Any, begins: bool) -> Any:
        if begins:
            policy.reset()
        return policy.act(observation, getattr(env, "info", None))

    return play


def peer(config: PPOConfig) -> Player:
    kind, name, network = PPO, "MlpPolicy", {}
    if config.env is taxi:
        kind = MaskablePPO
    elif config.env is breakout:
        network = {"features_extractor_class": SmallCnn}
    elif config.memory:  # by default it has one for the actor and one for the critic
        kind, name, network = RecurrentPPO, "MlpLstmPolicy", {"lstm_hidden_size": config.hidden[0]}
    copies = make_vec_env(config.env, config.num_envs, seed=config.seed * config.num_envs)
    # Neither side normalises an image, or Taxi's one-hot observation.
    copies = VecNormalize(copies, norm_obs=config.env is blind_cartpole, gamma=config.gamma)
    model = kind(
        name,
        copies,
        learning_rate=lambda remaining: config.lr * remaining,
        n_steps=config.frames_per_batch // config.num_envs,
        batch_size=config.minibatch_size,
        n_epochs=config.epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        ent_coef=config.entropy_coef,
        policy_kwargs=network,
        seed=config.seed * config.num_envs,
        device="cpu",
    ).learn(config.iterations * config.frames_per_batch)
    memory = None

    def play(observation: Any, env: Any, begins: bool) -> Any:
        nonlocal memory
        masks = {"action_masks": env.action_masks()} if kind is MaskablePPO else {}
        seen = copies.normalize_obs(observation)
        action, memory = model.predict(seen, None if begins else memory, deterministic=True, **masks)
        return action.item()

    return play


class SmallCnn(BaseFeaturesExtractor):
    """What ``--network auto`` gives a 10 × 10 image. The peer's own CNN needs 36 × 36."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        super().__init__(space, 128)
        convolution = nn.Conv2d(space.shape[-1], 16, 3)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images.movedim(-1, 1))


def greedy_return(play: Player, env: gymnasium.Env, episodes: int) -> float:
    total = 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=10**6 + episode)
        for step in range(10_000):
            observation, reward, terminated, truncated, _ = env.step(play(observation, env, step == 0))
            total += float(reward)
            if terminated or truncated:
                break
    return total / episodes


def run(task: str, side: Callable[[PPOConfig], Player], seed: int, changes: dict[str, Any]) -> dict[str, Any]:
    options, episodes = TASKS[task]
    config = PPOConfig(**PLAIN | options | changes, seed=seed, device="cpu", eval_episodes=1, progress=False)
    CountForbidden.count, start = 0, time.process_time()
    play = side(config)
    seconds = time.process_time() - start
    found = {"return": greedy_return(play, config.env(), episodes), "seconds": round(seconds, 1)}
    print(
        json.dumps(
            {"task": task, "side": side.__name__, "seed": seed, **found, "forbidden": CountForbidden.count}
        )
    )
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--sides", nargs="+", choices=["ours", "peer"], default=["ours", "peer"])
    parser.add_argument("--options", type=json.loads, default={}, help="changes for both sides, as JSON")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    sides = [side for side in (ours, peer) if side.__name__ in args.sides]
    for task in args.tasks:
        runs = [[run(task, side, seed, args.options) for side in sides] for seed in args.seeds]
        for side, found in zip(sides, zip(*runs, strict=True), strict=True):
            means = {name: statistics.mean(each[name] for each in found) for name in ("return", "seconds")}
            print(
                f"{task}, {side.__name__}: return {means['return']:.2f} in {means['seconds']:.0f} s",
                flush=True,
            )
