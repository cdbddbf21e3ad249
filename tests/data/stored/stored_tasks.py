"""The user's own code that the stored runs were trained with."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Drift(gymnasium.Env):
    """One dimension of its action has bounds, and the other has none."""

    observation_space = spaces.Dict(image=spaces.Box(0, 255, (4, 4, 1), np.uint8), gear=spaces.Discrete(2))
    action_space = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))

    def observe(self):
        image = self.np_random.integers(256, size=(4, 4, 1), dtype=np.uint8)
        return {"image": image, "gear": int(self.np_random.integers(2))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), -float(np.abs(action - 1).sum()), self.np_random.random() < 0.2, False, {}


class Hunt(ParallelEnv):
    """Two groups of agents, with different spaces."""

    possible_agents = ("fox_0", "fox_1", "hare_0")

    def __init__(self, length=5):
        self.length, self.random = length, np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3 if "fox" in agent else 2,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3 if "fox" in agent else 2)

    def observe(self):
        return {agent: self.random.random(self.observation_space(agent).shape) for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        seen, over = self.observe(), self.time == self.length
        self.agents = [] if over else self.agents
        rewards = {agent: float(action) for agent, action in actions.items()}
        return (
            seen,
            rewards,
            dict.fromkeys(seen, over),
            dict.fromkeys(seen, False),
            {name: {} for name in seen},
        )


def digits(prompt, completion, answer):
    return sum(int(character) for character in completion if character.isdigit()) / 10


if "Drift-v0" not in gymnasium.registry:
    gymnasium.register("Drift-v0", Drift)
