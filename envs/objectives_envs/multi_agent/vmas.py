"""The multi-agent scenarios of VMAS."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Composite, Unbounded

from objectives_envs.base import BatchEnv
from objectives_envs.multi_agent._vmas_random import Stream


class VmasBatch(BatchEnv):
    """A VMAS scenario, with all its agents in the group ``agents``, of batch size ``[num_envs, agents]``.

    The group holds ``observation``, ``action`` and ``reward``; the done flags are at the root. Unlike in
    TorchRL's `VmasEnv`, reaching `max_steps` is a truncation, so the value is bootstrapped there. Shorter
    observations are padded with zeros, and actions are clamped to their bounds.

    Each instance has its own random stream. A `state_dict` holds no episode in flight.

    Examples:
        >>> VmasBatch("balance", 2, n_agents=3).rollout(4)["next", "agents", "reward"].shape
        torch.Size([2, 4, 3, 1])
    """

    def __init__(
        self,
        scenario: str,
        num_envs: int = 1,
        *,
        device: torch.device | str = "cpu",
        max_steps: int = 100,
        **scenario_options: Any,
    ) -> None:
        import vmas
        from gymnasium.spaces import Box, Discrete, MultiDiscrete

        from objectives_envs.gym.spaces import action_spec, describe_space

        known = sorted([*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios])
        if scenario not in known:
            raise ValueError(f"VMAS has no scenario {scenario!r}. It has: {', '.join(known)}.")
        options = {"max_steps": max_steps, "clamp_actions": True, "terminated_truncated": True}
        with Stream(0, torch.device(device)).in_use():  # what a scenario draws once is the same in every copy
            world = vmas.make_env(scenario, num_envs, device=device, **options, **scenario_options)
            seen = _stack(world.get_from_scenario(True, False, False, False)[0])
        first, *others = world.action_space
        if any(space != first for space in others):
            raise ValueError(
                f"The agents of {scenario!r} have different action spaces, so cannot share a policy."
            )
        shape = (num_envs, world.n_agents)
        group = Composite(observation=Unbounded(seen.shape), shape=shape)
        super().__init__(num_envs, device=device, observation={"agents": group})
        if hasattr(first, "low"):  # its spaces are the old Gym's
            space: Any = Box(first.low, first.high, dtype=np.float32)
        else:
            space = MultiDiscrete(first.nvec) if hasattr(first, "nvec") else Discrete(first.n)
        self.full_action_spec = Composite(
            agents=Composite(action=action_spec(space)).expand(shape), shape=(num_envs,)
        )
        rewards = Composite(reward=Unbounded((*shape, 1)), shape=shape)
        self.full_reward_spec = Composite(agents=rewards, shape=(num_envs,))
        self._world, self._seen, self.step_limit = world, seen, max_steps
        self._descriptions = describe_space(space, "agents.action", bounds=True)
        self.set_seed(int(torch.randint(2**31, ())))

    def describe_spaces(self) -> dict[str, str]:
        return self._descriptions

    def render(self) -> Any:
        return self._world.render(mode="rgb_array")

    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        actions = tensordict.get(("agents", "action")).clone()  # VMAS scales them in place
        with self._stream.in_use():
            observations, rewards, terminated, truncated, _ = self._world.step(list(actions.unbind(1)))
        self._seen = _stack(observations)
        return {
            ("agents", "reward"): torch.stack(rewards, dim=1).reshape(*actions.shape[:2], 1).float(),
            "terminated": terminated.unsqueeze(-1).clone(),
            "truncated": truncated.unsqueeze(-1),
        }

    def _restart(self, rows: Tensor) -> None:
        if not rows.any():
            return
        with self._stream.in_use():
            if rows.all():
                self._world.reset(return_observations=False)
            else:
                for row in rows.squeeze(-1).nonzero().flatten().tolist():
                    self._world.reset_at(row, return_observations=False)
            fresh = _stack(self._world.get_from_scenario(True, False, False, False)[0])
        self._seen = torch.where(rows.unsqueeze(-1), fresh, self._seen)

    def _observe(self) -> dict[str, Any]:
        return {"agents": TensorDict(observation=self._seen, batch_size=self._seen.shape[:2])}

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._stream = Stream(seed, self._seen.device)


def _stack(observations: list[Any]) -> Tensor:
    """The agents' observations as ``[num_envs, agents, features]``."""
    flat = [_flatten(observation) for observation in observations]
    width = max(observation.shape[-1] for observation in flat)
    return torch.stack([pad(observation, (0, width - observation.shape[-1])) for observation in flat], dim=1)


def _flatten(observation: Any) -> Tensor:
    if isinstance(observation, dict):
        return torch.cat([_flatten(part) for part in observation.values()], dim=-1)
    return observation.reshape(len(observation), -1).float()
