"""Small environments that check what they are given."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from objectives.recipes.run import import_function

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
EXAMPLES = Path(__file__).parents[2] / "examples"
VAULT, ROCKFALL = f"{EXAMPLES / 'vault.py'}:Vault", f"{EXAMPLES / 'rockfall.py'}:Rockfall"
Vault, Rockfall = import_function(VAULT, "--env"), import_function(ROCKFALL, "--env")


class Echo(gymnasium.Env):
    """Draws its observations, keeps those and the actions that it gets, and ends at random."""

    def __init__(self, observed=None, actions=None):
        self.observation_space = observed or spaces.Box(-1, 1, (3,))
        self.action_space, self.shown, self.taken = actions or spaces.Discrete(2), [], []

    def observe(self):
        self.observation_space.seed(int(self.np_random.random() * 2**31))
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.taken.append(action)
        return self.observe(), self.np_random.random(), self.np_random.random() < 0.15, False, {}


class Masked(gymnasium.Env):
    """Allows one option of four, gives its mask as `source` says, and raises at any other."""

    action_space = spaces.Discrete(4, start=-1)

    def __init__(self, source):
        self.source, self.observation_space = source, spaces.Box(-1, 1, (1,))
        if source == "observation":
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=spaces.MultiBinary(4))
        if source == "method":
            self.action_masks = lambda: list(self.mask > 0)

    def observe(self, last=False):
        self.mask = np.int8((np.arange(4) == self.np_random.integers(4)) & (not last))
        x = np.zeros(1, np.float32)
        info = {"action_mask": self.mask} if self.source == "info" else {}
        return {"x": x, "action_mask": self.mask} if self.source == "observation" else x, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action + 1], "a forbidden action"
        self.time += 1
        observation, info = self.observe(last=self.time == 5)
        return observation, float(action), self.time == 5, False, info
