"""A task that needs an image, a mask, a composite action and memory, all at once.

objectives train ppo --env examples/vault.py:Vault --memory gru --frames 60000
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Vault(gymnasium.Env):
    """A lamp shines for one step, and then it is dark. At the last step, open the vault.

    Half a point is for the door of the lamp's colour, and half for turning the dial into the quarter in
    which the lamp stood. Until then the only door allowed is 0, to wait. At the end waiting is forbidden,
    and so is one wrong door. Guessing earns 0.375.
    """

    observation_space = spaces.Dict(view=spaces.Box(0, 255, (8, 8, 3), np.uint8), time=spaces.Box(0, 1, (1,)))
    action_space = spaces.Dict(door=spaces.Discrete(4), dial=spaces.Box(0, 100, (1,)))

    def __init__(self, delay: int = 3) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.colour, self.quarter, self.row, other = self.np_random.integers([3, 4, 7, 2])
        self.locked, self.time = 1 + (self.colour + 1 + other) % 3, 0
        return self.observe()

    def step(self, action: dict) -> tuple[dict, float, bool, bool, dict]:
        if not self.allowed()[action["door"]]:
            raise ValueError(f"Door {action['door']} is forbidden.")
        over, reward = self.time == self.delay, 0.0
        if over:
            reward += 0.5 * (action["door"] == 1 + self.colour)
            reward += 0.5 * (min(action["dial"][0] // 25, 3) == self.quarter)
        self.time = min(self.time + 1, self.delay)
        observation, info = self.observe()
        return observation, reward, over, False, info

    def allowed(self) -> np.ndarray:
        doors = np.arange(4)
        return (doors > 0) & (doors != self.locked) if self.time == self.delay else doors == 0

    def observe(self) -> tuple[dict, dict]:
        view = np.zeros((8, 8, 3), dtype=np.uint8)
        if self.time == 0:
            view[self.row : self.row + 2, 2 * self.quarter : 2 * self.quarter + 2, self.colour] = 255
        observation = {"view": view, "time": np.float32([self.time / self.delay])}
        return observation, {"action_mask": {"door": self.allowed()}}
