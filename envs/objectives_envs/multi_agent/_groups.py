"""PettingZoo's agents, in groups of those that can share a policy."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded

from objectives_envs.base import FLAGS, Translator
from objectives_envs.gym.masks import NothingAllowed
from objectives_envs.gym.results import write_reward
from objectives_envs.gym.slots import AgentSlots

# The other entries at the root of a rollout.
_TAKEN = (*FLAGS, "next", "state", "params", "collector", "index", "mask", "reward", "action", "observation")


def group_agents(env: Any) -> dict[str, list[Any]]:
    """Group the agents whose spaces are equal, and whose names differ only in a number at the end."""
    kinds: list[tuple[Any, list[Any]]] = []
    for agent in env.possible_agents:
        numbered = re.fullmatch(r"(.*?)[_ -]?\d+", str(agent))
        kind = (numbered and numbered[1], env.observation_space(agent), env.action_space(agent))
        if (alike := next((agents for other, agents in kinds if other == kind), None)) is None:
            kinds.append((kind, alike := []))
        alike.append(agent)
    if len(kinds) == 1:
        return {"agents": kinds[0][1]}
    stems = [kind[0] for kind, _ in kinds]
    names = [stem if stem and stems.count(stem) == 1 else str(agents[0]) for (stem, *_), agents in kinds]
    names = [f"{name}_agents" if name in _TAKEN else name.replace(".", "_") for name in names]
    return {name: agents for name, (_, agents) in zip(names, kinds, strict=True)}


class Group:
    """Holds alike `agents` in `num_envs` copies of `env`. An absent agent shows zeros and a false mask."""

    def __init__(self, env: Any, agents: list[Any], num_envs: int, *, flatten: bool, masked: bool) -> None:
        self.agents, self.shape = agents, (num_envs, len(agents))
        spaces = env.observation_space(agents[0]), env.action_space(agents[0])
        self.slots = AgentSlots(*spaces, self.shape, flatten=flatten, masked=masked)
        self.alive = np.zeros(self.shape, dtype=bool)
        self._reward = np.zeros((*self.shape, 1), dtype=np.float32)
        self._terminated, self._truncated = np.zeros((2, *self.shape, 1), dtype=bool)
        flags = {name: Categorical(2, (*self.shape, 1), dtype=torch.bool) for name in FLAGS}
        mask = Categorical(2, self.shape, dtype=torch.bool)
        self.spec = Composite(self.slots.specs | flags, mask=mask, shape=self.shape)
        self.reward_spec = Composite(reward=Unbounded((*self.shape, 1)), shape=self.shape)

    @property
    def acting(self) -> np.ndarray:
        """Where an agent has to choose an action now."""
        return self.alive

    def actions(self, entries: TensorDictBase) -> list[dict[Any, Any]]:
        """For each copy, the actions of the agents that act."""
        flat = iter(self.slots.actions(entries))
        rows = [zip(self.agents, alive, flat, strict=False) for alive in self.acting]
        return [{agent: action for agent, alive, action in row if alive} for row in rows]

    def write_observations(
        self, row: int, living: set[Any], observations: Mapping, infos: Mapping, masks: Mapping
    ) -> None:
        """Store the result of a reset or a step. An agent that has just left keeps its last observation."""
        for slot, agent in enumerate(self.agents):
            if agent in living and agent not in observations:
                raise ValueError(f"{agent!r} is among the environment's agents, but has no observation.")
            if agent in living or (self.alive[row, slot] and agent in observations):
                given = observations[agent], infos.get(agent), masks.get(agent)
                last = agent not in living
                self.slots.write(
                    (row, slot), *given, last=last, ended=last and self._terminated[row, slot, 0]
                )
            self.alive[row, slot] = agent in living

    def write_outcome(
        self, row: int, living: set[Any], rewards: Mapping, ended: Mapping, cut: Mapping
    ) -> None:
        """Store a step's rewards and flags, before its observations. An agent that vanishes is terminated."""
        for slot, agent in enumerate(self.agents):
            write_reward(self._reward, (row, slot), rewards.get(agent, 0.0))
            if self.alive[row, slot] and agent not in living:
                self._truncated[row, slot] = cut.get(agent, False)
                self._terminated[row, slot] = ended.get(agent, False) or not cut.get(agent, False)

    def was_cut(self, row: int) -> bool:
        return bool((self._truncated[row] & ~self._terminated[row]).any())

    def rewards(self) -> torch.Tensor:
        return torch.from_numpy(self._reward.copy())

    def clear_outcome(self) -> None:
        """Forget the last step's outcome, and the agents that left in it."""
        self.slots.clear(~self.alive)
        for array in (self._reward, self._terminated, self._truncated):
            array.fill(0)

    def read(self) -> TensorDictBase:
        ended, cut = self._terminated.copy(), self._truncated.copy()
        flags = {"mask": self.acting.copy(), "done": ended | cut, "terminated": ended, "truncated": cut}
        return TensorDict(self.slots.read() | {k: torch.from_numpy(v) for k, v in flags.items()}, self.shape)


class ZooTranslator(Translator):
    """From ``{agent: observation}`` to ``{agent: action}``. An agent that may do nothing gets no action."""

    def __init__(self, groups: dict[str, Group]) -> None:
        self._groups = groups
        # Who acted last. It changes only in `decode`, so that a refused call leaves the memories alone.
        self._acted = {name: group.alive.copy() for name, group in groups.items()}

    def keep_only(self, keys: list[Any]) -> None:
        for name, group in self._groups.items():
            group.slots.keep_only([key[1:] for key in keys if key[0] == name])

    def encode(self, observation: Any, info: Any, action_mask: Any) -> TensorDictBase:
        known = [agent for group in self._groups.values() for agent in group.agents]
        if not isinstance(observation, Mapping) or not any(agent in observation for agent in known):
            raise ValueError(f"act needs a dictionary with the observations of some of the agents {known}.")
        for agent in [*observation, *(action_mask or ())]:
            if agent not in known:
                raise ValueError(f"There is no agent {agent!r}. The environment's agents are {known}.")
        entries = TensorDict({}, [1])
        for name, group in self._groups.items():
            group.alive.fill(False)
            for slot, agent in enumerate(group.agents):
                with contextlib.suppress(NothingAllowed):  # as in the last observation of one that has left
                    if agent in observation:
                        given = (info or {}).get(agent), (action_mask or {}).get(agent)
                        group.slots.write_given((0, slot), observation[agent], *given)
                        group.alive[0, slot] = True
            group.clear_outcome()
            entries[name] = group.read().set("is_init", torch.from_numpy(~self._acted[name]).unsqueeze(-1))
        return entries

    def decode(self, tensordict: TensorDictBase) -> Any:
        self._acted = {name: group.alive.copy() for name, group in self._groups.items()}
        found = [group.actions(tensordict.get(name))[0] for name, group in self._groups.items()]
        return {agent: action for actions in found for agent, action in actions.items()}
