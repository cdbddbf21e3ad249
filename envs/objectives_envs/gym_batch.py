"""Any Gymnasium environment, many at a time."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded

from objectives_envs.base import BatchEnv

if TYPE_CHECKING:
    import gymnasium


class GymBatch(BatchEnv):
    """`num_envs` copies of a Gymnasium environment, stepped in this process.

    ``observation`` is the flattened observation, in float32. ``action`` mirrors the action space: a Tuple's
    parts are named "0", "1", ... and a Dict's keep their names. Continuous actions are clipped to their
    bounds.

    Gymnasium cannot save an episode, so a `state_dict` holds only each copy's random state.

    Args:
        make: Returns one copy, such as ``lambda: gymnasium.make("CartPole-v1")``.
    """

    def __init__(
        self, make: Callable[[], "gymnasium.Env"], num_envs: int = 1, *, device: torch.device | str = "cpu"
    ) -> None:
        from gymnasium.spaces import flatdim, flatten

        from objectives_envs._spaces import action_spec, split_actions

        copies = [make() for _ in range(num_envs)]
        space = copies[0].observation_space
        if not space.is_np_flattenable:
            raise ValueError(f"The observation space {space} has no fixed size. Wrap it in one that has.")
        super().__init__(
            num_envs, device=device, observation={"observation": Unbounded((num_envs, flatdim(space)))}
        )
        self.full_action_spec = Composite(action=action_spec(copies[0].action_space)).expand(num_envs)
        self.reward_spec = Unbounded((num_envs, 1))
        self._copies, self._action_space, self._split_actions = copies, copies[0].action_space, split_actions
        self._flatten = functools.partial(flatten.dispatch(type(space)), space)
        self._observations = np.zeros((num_envs, flatdim(space)), dtype=np.float32)
        self._seeds: dict[int, int] = {}

    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        actions = self._split_actions(self._action_space, tensordict.get("action"))
        reward = np.empty((len(actions), 1), dtype=np.float32)
        terminated, truncated = np.empty((2, len(actions), 1), dtype=bool)
        for row, (copy, action) in enumerate(zip(self._copies, actions, strict=True)):
            observation, reward[row], terminated[row], truncated[row], _ = copy.step(action)
            self._observations[row] = self._flatten(observation)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return {name: torch.from_numpy(values) for name, values in outcome.items()}

    def _restart(self, rows: Tensor) -> None:
        for row in rows.numpy(force=True).nonzero()[0]:
            observation, _ = self._copies[row].reset(seed=self._seeds.pop(row, None))
            self._observations[row] = self._flatten(observation)

    def _observe(self) -> dict[str, Any]:
        return {"observation": torch.from_numpy(self._observations.copy())}

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:  # Gymnasium takes a seed only with a reset
            self._seeds = dict(
                enumerate(np.random.SeedSequence(seed).generate_state(len(self._copies)).tolist())
            )

    def get_extra_state(self) -> list[Any]:
        return [copy.np_random.bit_generator.state for copy in self._copies]

    def set_extra_state(self, state: list[Any]) -> None:
        self._seeds = {}
        for copy, random_state in zip(self._copies, state, strict=True):
            copy.np_random.bit_generator.state = random_state

    def close(self, *, raise_if_closed: bool = True) -> None:
        for copy in self._copies:
            copy.close()
        super().close(raise_if_closed=raise_if_closed)
