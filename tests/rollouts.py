"""Rollouts that TorchRL's own environments, wrappers and collectors made, and a plain loop over them."""

import gymnasium
import numpy as np
import torch
import torch.distributions as D
from gymnasium import spaces
from pettingzoo import AECEnv
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import modules as rl
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymWrapper,
    InitTracker,
    PettingZooWrapper,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules.utils import get_primers_from_module

from tests.actors import single
from tests.versions import Collector

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def gym(name, copies, *transforms, seed=0, **options):
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    made = (
        gymnasium.make_vec(name, copies, "sync", vector_kwargs=same_step, **options)
        if copies
        else gymnasium.make(name, **options)
    )
    env = TransformedEnv(GymWrapper(made, categorical_action_encoding=True), Compose())
    for transform in transforms:
        env.append_transform(transform)
    env.set_seed(seed)
    return env


def value_of(width, source="observation", key="state_value"):
    return Module(nn.Linear(width, 1), [source], [key])


def pole_actor(*layers, width=4):
    return single(
        Module(nn.Sequential(nn.Linear(width, 8), *layers, nn.Linear(8, 2)), ["observation"], ["logits"]),
        D.Categorical,
    )


def remembering(name, out, size, kind=rl.GRUModule, **options):
    states = [f"{name}_h", f"{name}_c"] if kind is rl.LSTMModule else [f"{name}_state"]
    memory = kind(
        4,
        8,
        in_keys=["observation", *states, "is_init"],
        out_keys=[name, *(("next", s) for s in states)],
        **options,
    )
    network = TensorDictSequential(memory, Module(nn.Linear(8, size), [name], [out]))
    with torch.no_grad():
        for weight in network.parameters():
            weight *= 3  # so that the memory matters
    return network


def roll(env, policy, steps):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return env.rollout(steps, policy, break_when_any_done=False)


def collect(env, policy, steps, skip=0, **options):
    frames = steps * env.batch_size.numel()
    batches = iter(
        Collector(env, policy, frames_per_batch=frames, auto_register_policy_transforms=False, **options)
    )
    for _ in range(skip):
        next(batches)
    return next(batches)


def recurrent(copies=3, kind=rl.GRUModule, seed=0, **options):
    """An environment with both networks' states, the actor and the critic."""
    actor = single(remembering("memory", "logits", 2, kind, **options), D.Categorical, ["logits"])
    critic = remembering("recall", "state_value", 1, kind, **options)
    env = gym("CartPole-v1", copies, InitTracker(), seed=seed, max_episode_steps=13)
    for network in (actor, critic):
        env.append_transform(get_primers_from_module(network))
    return env, actor, critic


def counted_pole(copies, *transforms, seed=0):
    return gym("CartPole-v1", copies, StepCounter(), *transforms, seed=seed, max_episode_steps=13)


class TicTacToe(AECEnv):
    """With `toll`, each move also pays the waiting player a little."""

    metadata = {"name": "tic_tac_toe"}  # noqa: RUF012
    possible_agents = ["x", "o"]  # noqa: RUF012

    def __init__(self, toll=0.0):
        super().__init__()
        self.toll = toll

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (9,))

    def action_space(self, agent):
        return spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.board = ["x", "o"], "x", np.zeros(9, np.float32)
        self.rewards, self.infos = dict.fromkeys("xo", 0.0), {"x": {}, "o": {}}
        self.terminations, self.truncations = dict.fromkeys("xo", False), dict.fromkeys("xo", False)

    def observe(self, agent):
        return self.board * (1 if agent == "x" else -1)

    def step(self, action):
        mover, other = ("x", "o") if self.agent_selection == "x" else ("o", "x")
        free = np.flatnonzero(self.board == 0)
        self.board[action if action in free else free[0]] = 1 if mover == "x" else -1
        won = any(abs(self.board[list(line)].sum()) == 3 for line in LINES)
        self.rewards = {mover: float(won), other: -float(won) + self.toll * (1 + int(action))}
        self.terminations = dict.fromkeys("xo", won or len(free) == 1)
        self.agent_selection = other


def tic_tac_toe(groups, toll=0.0):
    return PettingZooWrapper(TicTacToe(toll), use_mask=True, group_map=groups, categorical_actions=True)


def by_hand(rows, gamma, lmbda, weigh=None):
    """GAE's advantages, or with `weigh` V-trace's x, by a plain loop over each agent's episodes.

    `rows` maps a name to a tensor `[rows, time, agents]`: reward, value, next_value, done, terminated, acts.
    """
    found = torch.zeros_like(rows["value"])
    for row, agent in np.ndindex(len(found), found.shape[2]):
        at = {name: entry.expand(found.shape)[row, :, agent].tolist() for name, entry in rows.items()}
        ends = sorted({t for t, done in enumerate(at["done"]) if done} | {len(at["done"]) - 1})
        for first, last in zip([0, *(end + 1 for end in ends)], ends, strict=False):
            moves = [t for t in range(first, last + 1) if at["acts"][t]]
            later, later_value, until = (
                0.0,
                0.0 if at["terminated"][last] else at["next_value"][last],
                last + 1,
            )
            for t in reversed(moves):
                delta = sum(at["reward"][t:until]) + gamma * later_value - at["value"][t]
                rho, c = (1.0, lmbda) if weigh is None else weigh(at["ratio"][t])
                later = found[row, t, agent] = rho * delta + gamma * c * float(later)
                later_value, until = at["value"][t], t
    return found
