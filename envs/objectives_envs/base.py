"""The base of the control environments: many episodes side by side, which restart on their own."""

import abc
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class BatchEnv(EnvBase):
    """An `EnvBase` that holds `num_envs` episodes, with the batch size ``[num_envs]``.

    A subclass sets its specs and says how to `_advance`, `_restart` and `_observe`. This class adds ``done``
    and ``episode_return``, the sum of the episode's rewards so far (of the agents' mean reward, if there are
    several). The step that ends an episode shows its final observation under ``next``.
    """

    episode_return: Tensor

    def __init__(self, num_envs: int, *, device: torch.device | str, observation: dict[str, Any]) -> None:
        """`observation` has the spec of each entry that `_observe` returns."""
        super().__init__(batch_size=(num_envs,), device=device)
        self.register_buffer("episode_return", torch.zeros(num_envs, 1, device=device))
        flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
        flags = {name: flag.clone() for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=(num_envs,))
        self.observation_spec = Composite(
            observation, episode_return=Unbounded((num_envs, 1)), shape=(num_envs,)
        )
        self._continue_at_reset = False  # set by a subclass that has loaded episodes in flight

    @abc.abstractmethod
    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        """Apply the actions. Return the reward, ``terminated`` and ``truncated``."""

    @abc.abstractmethod
    def _restart(self, rows: Tensor) -> None:
        """Begin new episodes where `rows`, a boolean ``[num_envs, 1]``, is true."""

    @abc.abstractmethod
    def _observe(self) -> dict[str, Any]:
        """The present observation, in tensors that later steps leave unchanged."""

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        outcome = self._advance(tensordict)
        reward = outcome[self.reward_key]
        self.episode_return.add_((reward if reward.ndim == 2 else reward.mean(1)).to(self.device))
        return self._show({**outcome, "done": outcome["terminated"] | outcome["truncated"]})

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        rows = None if tensordict is None else tensordict.get("_reset", None)
        if rows is None:
            rows = torch.full_like(self.episode_return, not self._continue_at_reset, dtype=torch.bool)
        first = self._begin(rows)
        self._continue_at_reset = False
        return first

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """What a collector calls. It equals the general method, which costs several times a cheap step."""
        outcome = self._step(tensordict)
        return tensordict.set("next", outcome), self._begin(outcome.get("done"))

    def _begin(self, rows: Tensor) -> TensorDictBase:
        self._restart(rows)
        self.episode_return.masked_fill_(rows, 0.0)
        return self._show({name: torch.zeros_like(rows) for name in ("done", "terminated", "truncated")})

    def _show(self, entries: dict[Any, Tensor]) -> TensorDictBase:
        entries = {**self._observe(), "episode_return": self.episode_return.clone(), **entries}
        return TensorDict(entries, self.batch_size, device=self.device)
