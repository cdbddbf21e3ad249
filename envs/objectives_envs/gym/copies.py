"""Copies of an environment that is written in plain Python, and their episodes saved by replay."""

import abc
import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from objectives_envs.base import BatchEnv
from objectives_envs.gym.wrappers import running_statistics, step_limit

_MOST_REPLAYED = 10_000  # steps of an episode
_TRIMMED_EVERY = 100

_Step = tuple[list[Tensor], list[Tensor]]  # the actions, and the rewards, which stay on the CPU


class Copies(BatchEnv):
    """Steps its copies one after the other, in this process.

    Such an environment cannot save an episode. So `save_episodes` returns the random state with which each
    episode began and the actions since, and `restore_episodes` replays them. If the replay gives other
    rewards or ends at another observation, that episode restarts.
    """

    def __init__(
        self, copies: Sequence[Any], *, device: torch.device | str, observation: dict[str, Any]
    ) -> None:
        if len({id(getattr(copy, "unwrapped", copy)) for copy in copies}) < len(copies):
            raise ValueError("The function returns the same environment twice. Make a new one at each call.")
        super().__init__(len(copies), device=device, observation=observation)
        self._copies, self._rows = copies, range(len(copies))
        self.step_limit = step_limit(copies[0])
        self.render_fps = getattr(copies[0], "metadata", {}).get("render_fps", 30)
        self._taken: collections.deque[_Step] = collections.deque(maxlen=_MOST_REPLAYED)
        self._clock = 0
        self._began: list[tuple[int, Any]] = [(0, None)] * len(copies)  # the clock, and `_next_start`

    @abc.abstractmethod
    def _next_start(self, row: int) -> Any:
        """Return what decides the copy's next episode: a seed, or a random state."""

    @abc.abstractmethod
    def _start(self, row: int, start: Any, *, again: bool) -> None:
        """Reset the copy. With `again`, `start` is that of an earlier episode."""

    @abc.abstractmethod
    def _play(self, tensordict: TensorDictBase, rows: Iterable[int]) -> dict[Any, Tensor]:
        """Do what `_advance` does, in these copies only."""

    @abc.abstractmethod
    def _allows(self, tensordict: TensorDictBase) -> np.ndarray:
        """For each copy, whether its masks allow the actions."""

    def running_statistics(self, make: Callable[[], Any]) -> dict[str, str]:
        return running_statistics(self._copies[0], make)

    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        outcome = self._play(tensordict, self._rows)
        actions = [tensordict.get(key) for key in self.action_keys]
        self._remember(actions, [outcome[key] for key in self.reward_keys])
        return outcome

    def _remember(self, actions: list[Tensor], rewards: list[Tensor]) -> None:
        self._taken.append((actions, rewards))
        object.__setattr__(self, "_clock", self._clock + 1)  # as in `_counted_step`
        if self._clock % _TRIMMED_EVERY == 0:
            self._trim()

    def _restart(self, rows: Tensor) -> None:
        for row in rows.numpy(force=True).nonzero()[0].tolist():
            self._began[row] = (self._clock, start := self._next_start(row))
            self._start(row, start, again=False)

    def _ages(self) -> list[int]:
        return [self._clock - clock for clock, _ in self._began]

    def _trim(self) -> None:
        """Forget the actions that no replay of an unfinished episode needs."""
        longest = max((age for age in self._ages() if age <= len(self._taken)), default=0)
        while len(self._taken) > longest:
            self._taken.popleft()

    def save_episodes(self) -> dict[str, Any]:
        self._trim()
        return super().save_episodes() | {
            "ages": self._ages(),
            "starts": [start for _, start in self._began],
            "actions": _stacked(actions for actions, _ in self._taken),
            "rewards": _stacked(rewards for _, rewards in self._taken),
            "observed": self._as_tensordict({}).exclude("episode_return").to_dict(),
        }

    def _resume(self, saved: dict[str, Any]) -> int:
        ages, steps = np.array(saved["ages"]), len(saved["actions"][0]) if saved["actions"] else 0
        self._taken.clear()
        for step in range(steps):
            actions = [leaf[step].to(self.device) for leaf in saved["actions"]]
            self._taken.append((actions, [leaf[step].cpu() for leaf in saved["rewards"]]))
        self._clock, self._began = 0, list(zip((-ages).tolist(), saved["starts"], strict=True))
        same = self._replay(ages, saved["starts"])
        self._endings.clear()
        then = TensorDict(saved["observed"], self.batch_size, device=self.device)
        for key, now in self._as_tensordict({}).exclude("episode_return").items(True, True):
            same &= (now == then[key]).reshape(len(same), -1).all(1).numpy(force=True)
        self._continue_at_reset, self._lost = True, torch.from_numpy(~same).to(self.device).unsqueeze(-1)
        return int((~same).sum())

    def _replay(self, ages: np.ndarray, starts: list[Any]) -> np.ndarray:
        """Replay the episodes so that all reach the present together. Return which ones repeated exactly."""
        going = np.zeros(len(ages), dtype=bool)
        for left, taken in zip(range(len(self._taken), -1, -1), [*self._taken, None], strict=True):
            for row in (ages == left).nonzero()[0].tolist():
                self._start(row, starts[row], again=True)
                going[row] = True
            if taken is not None:
                actions, rewards = taken
                step = self.full_action_spec.zero().update(dict(zip(self.action_keys, actions, strict=True)))
                going &= self._allows(step)
                with contextlib.suppress(Exception):  # on another course it may refuse an action
                    rows, going = going.nonzero()[0].tolist(), np.zeros_like(going)
                    outcome = self._play(step, rows)
                    going[rows] = ~(outcome["terminated"] | outcome["truncated"]).numpy()[rows, 0]
                    for key, paid in zip(self.reward_keys, rewards, strict=True):
                        going &= (outcome[key] == paid).flatten(1).all(1).numpy()
        return going

    def render(self) -> Any:
        return self._copies[0].render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        for copy in self._copies:
            copy.close()
        super().close(raise_if_closed=raise_if_closed)


def _stacked(steps: Iterable[list[Tensor]]) -> list[Tensor]:
    return [torch.stack(leaf).detach() for leaf in zip(*steps, strict=True)]
