"""Any parallel PettingZoo environment, many at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from objectives_envs.base import Translator
from objectives_envs.gym.copies import Copies
from objectives_envs.gym.results import RESET, STEP, checked_result


class ZooBatch(Copies):
    """`num_envs` copies of a PettingZoo parallel environment, whose agents may die or join.

    Each group of alike agents is an entry of batch size ``[num_envs, agents]``, named ``agents`` if it is the
    only one. It holds what a `GymBatch` holds, each agent's own done flags, and ``mask``, which is true for
    the living. The root is done when no agent is left, and holds ``state`` if the environment has one.

    Args:
        make: Returns one copy, such as ``pursuit_v6.parallel_env``.
        flatten: As for `GymBatch`.

    Examples:
        >>> from gymnasium.spaces import Discrete
        >>> from pettingzoo import ParallelEnv
        >>> class Relay(ParallelEnv):
        ...     possible_agents = ["runner_0", "runner_1"]
        ...     observation_space = action_space = lambda self, agent: Discrete(2)
        ...
        ...     def reset(self, seed=None, options=None):
        ...         self.agents = ["runner_0"]
        ...         return {"runner_0": 0}, {}
        >>> ZooBatch(Relay, 2).reset()["agents", "mask"].tolist()
        [[True, False], [True, False]]
    """

    _group_class: Any = None

    def __init__(
        self,
        make: Callable[[], Any],
        num_envs: int = 1,
        *,
        device: torch.device | str = "cpu",
        flatten: bool = True,
    ) -> None:
        from objectives_envs.gym.masks import mask_in
        from objectives_envs.gym.observations import observations_of
        from objectives_envs.multi_agent._groups import Group, group_agents

        copies = [make() for _ in range(num_envs)]
        first = copies[0]
        observations, infos = checked_result(first.reset(seed=0), RESET)
        if not getattr(first, "possible_agents", None):
            raise ValueError("The environment needs possible_agents: a list of all that can ever join.")
        masked = {
            a: mask_in(observations.get(a), infos.get(a)) is not None
            for a in first.agents
            if a in observations
        }
        groups = {}
        for name, agents in group_agents(first).items():
            # Of a group that joins later, the space tells, or else the others do.
            seen = [masked[agent] for agent in agents if agent in masked] or masked.values()
            in_space = "action_mask" in getattr(first.observation_space(agents[0]), "spaces", ())
            has_mask = any(seen) or in_space or bool(_masks_of(first))
            groups[name] = (self._group_class or Group)(
                first, agents, num_envs, flatten=flatten, masked=has_mask
            )
        space = _state_space(first)
        state = None if space is None else observations_of(space, (num_envs,), flatten=flatten, name="state")
        specs = {name: group.spec for name, group in groups.items()}
        super().__init__(copies, device=device, observation=specs | ({"state": state.spec} if state else {}))
        shape = self.batch_size
        self.full_action_spec = Composite({n: g.slots.action_spec for n, g in groups.items()}, shape=shape)
        self.full_reward_spec = Composite({n: g.reward_spec for n, g in groups.items()}, shape=shape)
        self._groups, self._state, self._agents = groups, state, set(first.possible_agents)
        self._seeds = np.random.default_rng()

    def _play(self, tensordict: TensorDictBase, rows: Iterable[int]) -> dict[Any, Tensor]:
        self._clear_outcome()
        chosen = [group.actions(tensordict.get(name)) for name, group in self._groups.items()]
        terminated, truncated = np.zeros((2, len(self._copies), 1), dtype=bool)
        for row in rows:
            copy, actions = self._copies[row], {a: x for each in chosen for a, x in each[row].items()}
            observations, rewards, ended, cut, infos = checked_result(copy.step(actions), STEP)
            living = {agent for agent in copy.agents if not (ended.get(agent) or cut.get(agent))}
            for group in self._groups.values():
                group.write_outcome(row, living, rewards, ended, cut)
            if not living:
                truncated[row] = any(group.was_cut(row) for group in self._groups.values())
                terminated[row] = ~truncated[row]
                for info in infos.values():
                    self._note_ending(row, info)
            self._write_observations(row, living, observations, infos, has_state=not terminated[row])
        paid = {(name, "reward"): group.rewards() for name, group in self._groups.items()}
        return {**paid, "terminated": torch.from_numpy(terminated), "truncated": torch.from_numpy(truncated)}

    def _write_observations(
        self, row: int, living: set, observations: Mapping, infos: Mapping, *, has_state: bool
    ) -> None:
        if strangers := living - self._agents:
            raise ValueError(f"{strangers.pop()!r} has joined, but is not in possible_agents.")
        masks = _masks_of(self._copies[row]) if living else {}
        for group in self._groups.values():
            group.write_observations(row, living, observations, infos, masks)
        if self._state is not None and has_state:
            self._state.write(row, self._copies[row].state())

    def _next_start(self, row: int) -> int:
        return int(self._seeds.integers(2**31))  # there is no agreed place for its generator

    def _start(self, row: int, start: int, *, again: bool) -> None:
        observations, infos = checked_result(self._copies[row].reset(seed=start), RESET)
        self._write_observations(row, set(self._copies[row].agents), observations, infos, has_state=True)

    def _restart(self, rows: Tensor) -> None:
        super()._restart(rows)
        self._clear_outcome()

    def _clear_outcome(self) -> None:
        for group in self._groups.values():
            group.clear_outcome()

    def _replay(self, ages: np.ndarray, starts: list[Any]) -> np.ndarray:
        going = super()._replay(ages, starts)
        self._clear_outcome()
        return going

    def _allows(self, tensordict: TensorDictBase) -> np.ndarray:
        each = [g.slots.allows(tensordict.get(name)) | ~g.acting for name, g in self._groups.items()]
        return np.concatenate(each, 1).all(1)

    def _observe(self) -> dict[str, Any]:
        entries = {name: group.read() for name, group in self._groups.items()}
        return entries if self._state is None else {**entries, "state": self._state.read()}

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._seeds = np.random.default_rng(seed)

    def describe_spaces(self) -> dict[str, str]:
        groups = self._groups.items()
        return {
            f"{name}.{key}": text for name, group in groups for key, text in group.slots.descriptions.items()
        }

    def translator(self) -> Translator:
        from objectives_envs.multi_agent._groups import ZooTranslator

        return ZooTranslator(self._groups)

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self._seeds.bit_generator.state)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._seeds.bit_generator.state = state


def _masks_of(env: Any) -> Mapping:
    found = getattr(env, "action_masks", None)
    masks = found() if callable(found) else found
    if masks is not None and not isinstance(masks, Mapping):
        raise ValueError(f"action_masks must give a dictionary by agent, not a {type(masks).__name__}.")
    return masks or {}


def _state_space(env: Any) -> Any:
    """None if the environment, which has been reset, has no ``state()``."""
    from gymnasium.spaces import Box

    try:
        state = env.state() if callable(getattr(env, "state", None)) else None
    except (NotImplementedError, AttributeError) as error:
        if getattr(error, "name", "metadata") != "metadata":  # PettingZoo's own refusal reads that
            raise
        return None
    if state is None or getattr(env, "state_space", None) is not None:
        return None if state is None else env.state_space
    if isinstance(state, Mapping):
        raise ValueError(
            "state() returns a dictionary. Describe it in a Dict state_space, or return one array."
        )
    state = np.asarray(state)
    return (
        Box(0, 255, state.shape, np.uint8) if state.dtype == np.uint8 else Box(-np.inf, np.inf, state.shape)
    )
