"""Any turn-based PettingZoo environment, many at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from objectives_envs.base import Translator
from objectives_envs.multi_agent._groups import Group, ZooTranslator
from objectives_envs.multi_agent.zoo import ZooBatch


class _OneMove:
    """Gives an `AECEnv` the parallel interface. A step is one move, and only the agent to move observes."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def action_masks(self) -> Mapping:
        found = getattr(self.env, "action_masks", None)
        masks = found() if callable(found) else found
        return masks if isinstance(masks, Mapping) else {} if masks is None else {self.agent_selection: masks}

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        self.env.reset(seed=seed)
        observations, *_, infos = self._to_next_move()
        return observations, infos

    def step(self, actions: Mapping) -> tuple[dict, ...]:
        self.env.step(actions[self.env.agent_selection])
        return self._to_next_move()

    def _to_next_move(self) -> tuple[dict, ...]:
        env = self.env
        outcome = [dict(each) for each in (env.rewards, env.terminations, env.truncations, env.infos)]
        observations = {}
        while env.agents:
            if not env.terminations[agent := env.agent_selection]:  # one that is cut off needs a value too
                observations[agent] = env.observe(agent)
                if not env.truncations[agent]:
                    break
            env.step(None)
        return observations, *outcome


class _TurnGroup(Group):
    """An agent that waits is masked. It shows its last move's observation, which its critic can value."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.waiting = np.zeros_like(self.alive)

    @property
    def acting(self) -> np.ndarray:
        return self.alive & ~self.waiting

    def write_observations(
        self, row: int, living: set[Any], observations: Mapping, infos: Mapping, masks: Mapping
    ) -> None:
        for slot, agent in enumerate(self.agents):
            if agent in observations:
                self.slots.write(
                    (row, slot),
                    observations[agent],
                    infos.get(agent),
                    masks.get(agent),
                    last=agent not in living,
                )
            elif agent in living and not self.alive[row, slot]:
                self.slots.clear((row, slot))
                if self.slots.masks is not None:
                    self.slots.masks.write((row, slot), None)
            self.alive[row, slot], self.waiting[row, slot] = agent in living, agent not in observations


class TurnBatch(ZooBatch):
    """`num_envs` copies of a PettingZoo `AECEnv`, with the entries of a `ZooBatch`.

    A step is one move. A group's ``mask`` is true for the agent whose turn it is.
    """

    takes_turns, _group_class = True, _TurnGroup

    def __init__(
        self,
        make: Callable[[], Any],
        num_envs: int = 1,
        *,
        device: torch.device | str = "cpu",
        flatten: bool = True,
    ) -> None:
        super().__init__(lambda: _OneMove(make()), num_envs, device=device, flatten=flatten)

    def _start(self, row: int, start: int, *, again: bool) -> None:
        for group in self._groups.values():
            group.alive[row] = False  # so that nobody remembers the game before
        super()._start(row, start, again=again)

    def translator(self) -> Translator:
        return _TurnTranslator(self._groups)


class _TurnTranslator(ZooTranslator):
    """If all agents share a policy, it also takes the mover's observation alone, and returns its action."""

    def encode(self, observation: Any, info: Any, action_mask: Any) -> TensorDictBase:
        agents = [agent for group in self._groups.values() for agent in group.agents]
        is_named = isinstance(observation, Mapping) and any(agent in observation for agent in agents)
        self._is_bare = len(self._groups) == 1 and not is_named
        given = [{agents[0]: each} if self._is_bare else each for each in (observation, info, action_mask)]
        return super().encode(*given)

    def decode(self, tensordict: TensorDictBase) -> Any:
        actions = super().decode(tensordict)
        return next(iter(actions.values()), None) if self._is_bare else actions
