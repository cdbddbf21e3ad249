"""CartPole, stepped by Gymnasium's vector entry point."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np

from objectives_envs.gym.batch import GymBatch


class CartPoleBatch(GymBatch):
    """Gives a `GymBatch`'s rollouts bit for bit, and steps all copies in one call.

    Left alone, the vector environment would spend a filler step on each reset, and draw all starts from one
    generator, so no episode could be replayed. So the single copies still draw the starts.
    """

    def __init__(self, make: Callable[[], Any], num_envs: int, **options: Any) -> None:
        super().__init__(make, num_envs, **options)
        spec = self._copies[0].spec
        self._vector: Any = gymnasium.make_vec(
            spec.id, num_envs, "vector_entry_point", **spec.kwargs, max_episode_steps=self.step_limit
        )
        self._vector.reset(seed=0)

    def _start(self, row: int, start: Any, *, again: bool) -> None:
        super()._start(row, start, again=again)
        vector = self._vector
        vector.state[:, row], vector.steps[row] = self._copies[row].unwrapped.state, 0
        vector.prev_done[row] = False

    def _step_into(
        self,
        entries: Any,
        rows: Iterable[int],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        result = self._vector.step(entries.get("action").numpy(force=True))
        observations, reward[:, 0], terminated[:, 0], truncated[:, 0], _ = result
        self._slots.write_rows(slice(None), observations)
