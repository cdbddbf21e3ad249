"""A PettingZoo task with unlike agents that die or join, action masks and a state.

objectives train mappo --env examples/rockfall.py:Rockfall --frames 50000 --frames-per-batch 2560
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LANES, STEPS, JOINS_AT = 5, 25, 5
VIEW, STEERING, FLYING = (
    spaces.Box(-LANES, LANES, (2,)),
    spaces.Discrete(3, start=-1),
    spaces.Box(-1, 1, (1,)),
)


class Rockfall(ParallelEnv):
    """Rocks fall on one of five lanes at each step, and all see where. An agent that is hit is gone.

    Each earns 1 for a step that it survives. Cars change lanes, and their mask keeps them on the road; a
    drone flies freely. One car joins late. The agents' mean return is 23.75 at best.
    """

    metadata = {"name": "rockfall"}  # noqa: RUF012
    possible_agents = ["car_0", "car_1", "car_2", "drone_0"]  # noqa: RUF012
    state_space = spaces.Box(-1, STEPS, (6,))

    def observation_space(self, agent: str) -> spaces.Space:
        return VIEW

    def action_space(self, agent: str) -> spaces.Space:
        return STEERING if agent.startswith("car") else FLYING

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.random, self.time = np.random.default_rng(seed), 0
        self.lanes = {agent: float(self.random.integers(LANES)) for agent in self.possible_agents}
        self.agents = [agent for agent in self.possible_agents if agent != "car_2"]
        return self.observe(self.agents)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        for agent in self.agents:
            self.lanes[agent] = np.clip(self.lanes[agent] + np.sum(actions[agent]), 0, LANES - 1)
        self.time += 1
        hit = {agent: abs(self.lanes[agent] - self.rock) < 0.5 for agent in self.agents}
        rewards = {agent: float(not hit[agent]) for agent in self.agents}
        if self.time == JOINS_AT:
            hit["car_2"], rewards["car_2"] = False, 0.0
        cut = dict.fromkeys(hit, self.time == STEPS)
        self.agents = [agent for agent in hit if not hit[agent] and not cut[agent]]
        observations, infos = self.observe(list(hit))
        return observations, rewards, hit, cut, infos

    def observe(self, agents: list[str]) -> tuple[dict, dict]:
        self.rock = self.random.integers(LANES)
        lanes = {agent: self.lanes[agent] for agent in agents}
        observations = {agent: np.float32([lane, self.rock - lane]) for agent, lane in lanes.items()}
        masks = {
            agent: {"action_mask": np.int8([lane > 0, 1, lane < LANES - 1])} for agent, lane in lanes.items()
        }
        return observations, {agent: masks[agent] if agent.startswith("car") else {} for agent in agents}

    def state(self) -> np.ndarray:
        lanes = [self.lanes[agent] if agent in self.agents else -1 for agent in self.possible_agents]
        return np.float32([*lanes, self.rock, self.time])
