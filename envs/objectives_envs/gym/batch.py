"""Any Gymnasium environment, many at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Unbounded

from objectives_envs.base import FLAGS, BatchEnv, Translator, seeds_from
from objectives_envs.gym._generators import generator_state, restore_generator
from objectives_envs.gym.copies import Copies
from objectives_envs.gym.results import RESET, STEP, checked_result, write_reward

if TYPE_CHECKING:
    import gymnasium

    from objectives_envs.gym.slots import AgentSlots


class ArrayBatch(BatchEnv):
    """A batch with Gymnasium's spaces. A subclass holds their arrays in `_slots`, and has `_step_into`."""

    _slots: "AgentSlots"
    _step_into: Callable[..., None]
    _remember: Callable[[list[Tensor], list[Tensor]], None]

    @property
    def is_flat(self) -> bool:
        """Whether `collect` can serve: the observation and the action are one tensor each, on the CPU."""
        entries = {*self.observation_spec.keys(True, True), *self.action_keys}
        return entries == {"observation", "episode_return", "action"} and self.device.type == "cpu"

    def collect(self, act: Callable[[Tensor], dict[str, Tensor]], steps: int) -> TensorDictBase:
        """Collect `steps` more steps after a `reset` or an earlier call, as TorchRL's collector would.

        It makes no TensorDict for each step, which costs more than a cheap simulator.

        Args:
            act: From the observation to ``action`` and whatever else is to be stored with it.
        """
        if not self.is_flat:
            raise ValueError("This environment has nested entries, a mask or a device. Use a Collector.")
        slots, rows, so_far = self._slots, range(self.batch_size[0]), self.episode_return.numpy()
        reward, before, after = np.zeros((3, steps, len(rows), 1), dtype=np.float32)
        terminated, truncated = np.zeros((2, *reward.shape), dtype=bool)
        now, later, seen = [], [], slots.read()
        for step, paid in enumerate(torch.from_numpy(reward)):
            now.append(entries := seen | act(seen["observation"]))
            self._counted_step(
                self._step_into, entries, rows, reward[step], terminated[step], truncated[step]
            )
            self._remember([entries["action"]], [paid])
            before[step] = so_far
            so_far += reward[step]
            after[step] = so_far
            later.append(seen := slots.read())
            if (done := terminated[step] | truncated[step]).any():
                self._reset_rows(torch.from_numpy(done))
                seen = slots.read()
        flags = dict(zip(FLAGS, (terminated | truncated, terminated, truncated), strict=True))
        root = _over_time(now, episode_return=before, **dict.fromkeys(FLAGS, np.zeros_like(terminated)))
        root["next"] = _over_time(later, episode_return=after, reward=reward, **flags)
        return TensorDict(root, [len(rows), steps], device=self.device, names=[None, "time"])

    def _play(self, tensordict: TensorDictBase, rows: Iterable[int]) -> dict[Any, Tensor]:
        reward = np.zeros((*self.batch_size, 1), dtype=np.float32)
        terminated, truncated = np.zeros((2, *reward.shape), dtype=bool)
        self._step_into(tensordict, rows, reward, terminated, truncated)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return {name: torch.from_numpy(values) for name, values in outcome.items()}

    def describe_spaces(self) -> dict[str, str]:
        return self._slots.descriptions


class GymBatch(ArrayBatch, Copies):
    """`num_envs` copies of a Gymnasium environment, stepped in this process.

    ``action`` mirrors the action space: a Tuple's parts are named "0", "1", ... and a Dict's keep their
    names. Continuous actions are clipped to their bounds. ``action_mask`` mirrors its discrete parts, if the
    environment has ``action_masks`` (a method or an array), or an ``"action_mask"`` in its observation or its
    info. To find that out, the first copy is reset once.

    A `state_dict` holds only each copy's random state; the episodes are in `save_episodes`.

    Args:
        make: Returns one copy, such as ``lambda: gymnasium.make("CartPole-v1")``.
        flatten: Make ``observation`` one float32 vector. Otherwise it mirrors the observation space: images
            keep their shape and their ``uint8``, and only what is no array is flattened.

    Examples:
        >>> import gymnasium
        >>> env = GymBatch(lambda: gymnasium.make("Blackjack-v1"), 2, flatten=False)
        >>> env.reset()["observation", "1"].shape
        torch.Size([2, 11])
    """

    def __init__(
        self,
        make: Callable[[], "gymnasium.Env"],
        num_envs: int = 1,
        *,
        device: torch.device | str = "cpu",
        flatten: bool = True,
    ) -> None:
        from objectives_envs.gym.masks import mask_in, options_of
        from objectives_envs.gym.slots import AgentSlots

        copies = [make() for _ in range(num_envs)]
        first = copies[0]
        masked = bool(options_of(first.action_space)) and (
            mask_in(*checked_result(first.reset(), RESET)) is not None or _action_masks(first) is not None
        )
        slots = AgentSlots(
            first.observation_space, first.action_space, (num_envs,), flatten=flatten, masked=masked
        )
        super().__init__(copies, device=device, observation=slots.specs)
        self.full_action_spec = slots.action_spec
        self.reward_spec = Unbounded((num_envs, 1))
        asks = masked and _action_masks(first) is not None
        self._slots, self._asks = slots, [functools.partial(_ask, copy) if asks else None for copy in copies]
        self._seeds: dict[int, int] = {}

    def _step_into(
        self,
        entries: Any,
        rows: Iterable[int],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        """Step these copies, and fill in their rows."""
        copies, slots, asks, actions = self._copies, self._slots, self._asks, self._slots.actions(entries)
        for row in rows:
            result = copies[row].step(actions[row])
            try:
                observation, reward[row], ended, cut, info = result
            except (TypeError, ValueError):  # these name the fault, and would slow every step
                write_reward(reward, row, checked_result(result, STEP)[1])
                raise
            if last := ended or cut:
                terminated[row], truncated[row] = ended, cut
                self._note_ending(row, info)
            mask = None if last or not (ask := asks[row]) else ask()
            slots.write(row, observation, info, mask, last=last, ended=ended)

    def _next_start(self, row: int) -> Any:
        return self._seeds.pop(row) if row in self._seeds else generator_state(self._copies[row].np_random)

    def _start(self, row: int, start: Any, *, again: bool) -> None:
        seed, ask = start if isinstance(start, int) else None, self._asks[row]
        if again and seed is None:
            restore_generator(self._copies[row], start)
        observation, info = checked_result(self._copies[row].reset(seed=seed), RESET)
        self._slots.write(row, observation, info, ask() if ask else None)

    def _allows(self, tensordict: TensorDictBase) -> np.ndarray:
        return self._slots.allows(tensordict)

    def _observe(self) -> dict[str, Any]:
        return self._slots.read()

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:  # Gymnasium takes a seed only with a reset
            self._seeds = dict(enumerate(seeds_from(seed, len(self._copies))))

    def translator(self) -> Translator:
        return _GymTranslator(self._slots)

    def get_extra_state(self) -> list[Any]:
        return [generator_state(copy.np_random) for copy in self._copies]

    def set_extra_state(self, state: list[Any]) -> None:
        self._seeds = {}
        for copy, random_state in zip(self._copies, state, strict=True):
            restore_generator(copy, random_state)


def _over_time(steps: list[dict[str, Tensor]], **arrays: np.ndarray) -> dict[str, Any]:
    """Stack the steps into ``[num_envs, time, ...]``. The `arrays` come with time first."""
    stacked = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
    return stacked | {key: torch.from_numpy(array.swapaxes(0, 1).copy()) for key, array in arrays.items()}


def _action_masks(copy: "gymnasium.Env") -> Any:
    try:
        return copy.get_wrapper_attr("action_masks")
    except AttributeError:
        return None


def _ask(copy: "gymnasium.Env") -> Any:
    found = _action_masks(copy)  # at each step, since an array may have been replaced
    return found() if callable(found) else found


class _GymTranslator(Translator):
    def __init__(self, slots: "AgentSlots") -> None:
        self._slots = slots

    def keep_only(self, keys: list[Any]) -> None:
        self._slots.keep_only(keys)

    def encode(self, observation: Any, info: Any, action_mask: Any) -> TensorDictBase:
        self._slots.write_given(0, observation, info, action_mask)
        return TensorDict(self._slots.read(), [1])

    def decode(self, tensordict: TensorDictBase) -> Any:
        return self._slots.actions(tensordict)[0]
