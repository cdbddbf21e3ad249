"""A Gymnasium vector environment, in any of its autoreset modes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor
from torchrl.data import Categorical, Unbounded

from objectives_envs.base import Translator, seeds_from
from objectives_envs.gym.batch import ArrayBatch, _GymTranslator
from objectives_envs.gym.masks import mask_in, options_of
from objectives_envs.gym.results import RESET, STEP, checked_result
from objectives_envs.gym.slots import AgentSlots
from objectives_envs.gym.wrappers import overwrites_final_observation, running_statistics, step_limit
from objectives_envs.resets import ResetCheck

_POOLS_OWN = ("env_id", "players")  # what EnvPool puts in `info` to say whose it is
_OVERWRITTEN = (
    "The reset writes over the final observation, which the mode SAME_STEP passes on without copying it. "
    "Return a copy of that array, or use another autoreset mode."
)


class VectorBatch(ArrayBatch):
    """A `VectorEnv` with the entries of a `GymBatch`.

    Where it can, it resets a copy as soon as its episode has ended. Some vector environments reset a copy
    only in the following step, whose action they ignore. Those get the entry ``mask``, which is false at such
    a filler step, so no loss trains on it.
    """

    def __init__(self, vector: Any, *, device: torch.device | str = "cpu", flatten: bool = True) -> None:
        count, base = vector.num_envs, vector.unwrapped
        has_copies, is_pool = isinstance(base, SyncVectorEnv | AsyncVectorEnv), hasattr(base, "all_env_ids")
        mode = getattr(base, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                f"{type(base).__name__} does not say when it resets a copy. "
                'Set its metadata["autoreset_mode"] to one of gymnasium.vector.AutoresetMode.'
            )
        mode, actions = AutoresetMode(mode), vector.single_action_space
        if is_pool and base.is_async:
            raise ValueError("With batch_size below num_envs, a pool steps only some copies. Leave it out.")
        if has_copies and mode is AutoresetMode.SAME_STEP and overwrites_final_observation(base.env_fns[0]()):
            raise ValueError(_OVERWRITTEN)
        # Other classes, and wrappers, may take a reset of some copies for one of all.
        has_fillers = mode is AutoresetMode.NEXT_STEP and not (vector is base and (has_copies or is_pool))
        ask = _asker(vector, has_copies) if options_of(actions) else None
        masked = bool(options_of(actions)) and (
            mask_in(*_checked(vector.reset(), RESET)) is not None or ask is not None
        )
        options: dict[str, Any] = {"flatten": flatten, "masked": masked}
        slots = AgentSlots(vector.single_observation_space, actions, (count,), **options)
        flag = {"mask": Categorical(2, (count,), dtype=torch.bool)} if has_fillers else {}
        super().__init__(count, device=device, observation=slots.specs | flag)
        self.full_action_spec, self.reward_spec = slots.action_spec, Unbounded((count, 1))
        self.step_limit = step_limit(getattr(base, "envs", [base])[0])
        self.render_fps = vector.metadata.get("render_fps", 30)
        self._vector, self._slots, self._ask, self._options = vector, slots, ask, options
        self._mode, self._has_copies, self._is_pool, self._has_fillers = (
            mode,
            has_copies,
            is_pool,
            has_fillers,
        )
        self._over, self._filling = np.zeros((2, count), dtype=bool)
        self._firsts: list[Any] = []  # in SAME_STEP mode, the last step's observations and info
        self._seeds: list[Any] = []  # for the next reset
        self._check = ResetCheck(base, (count,), 'options["reset_mask"]')

    def _advance(self, tensordict: Any) -> dict[Any, Tensor]:
        return self._play(tensordict, ())

    def _remember(self, actions: list[Tensor], rewards: list[Tensor]) -> None:
        """Do nothing, since one copy's episode cannot be replayed alone."""

    def _step_into(
        self,
        entries: Any,
        rows: Iterable[int],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        result = self._vector.step(self._slots.batched_actions(entries))
        observations, paid, ended, cut, info = _checked(result, STEP)
        for array, values in ((reward, paid), (terminated, ended), (truncated, cut)):
            array[:] = np.reshape(values, array.shape)
            array[self._filling] = 0
        self._filling[:], self._over[:] = False, (terminated | truncated)[:, 0]
        self._write((~self._over).nonzero()[0], observations, info)
        if self._mode is AutoresetMode.SAME_STEP and self._over.any():
            self._firsts[:] = observations, info
            for row in (truncated & ~terminated).nonzero()[0].tolist():
                _require_final_observation(observations, info, row)
            observations, info = info.get("final_obs", observations), info.get("final_info", info)
        for row in self._over.nonzero()[0].tolist():
            self._slots.write(row, _row(observations, row), None, last=True, ended=terminated[row, 0])
            own = _row(info, row)
            self._note_ending(
                row, {k: v for k, v in own.items() if k not in _POOLS_OWN} if self._is_pool else own
            )

    def _write(self, rows: np.ndarray, observations: Any, info: Any) -> None:
        masks = None if self._ask is None else self._ask()
        given = {"action_mask": info["action_mask"]} if "action_mask" in info else {}
        if given or not self._slots.write_rows(rows, observations):
            given["_action_mask"] = info.get("_action_mask")
            for row in rows.tolist():
                self._slots.write(
                    row, _row(observations, row), _row(given, row), None if masks is None else masks[row]
                )

    def _restart(self, rows: Tensor) -> None:
        flags = rows.numpy(force=True)[:, 0].copy()
        chosen, have_ended = flags.nonzero()[0], not self._seeds and (flags == self._over).all()
        if not flags.any():
            return
        if self._mode is AutoresetMode.SAME_STEP and have_ended:
            self._write(chosen, *self._firsts)
        elif flags.all():
            seed = self._seeds.pop() if self._seeds else None
            self._write(chosen, *_checked(self._vector.reset(seed=seed), RESET))
        elif self._has_fillers and have_ended:
            self._filling[:] = flags
            self._slots.clear(chosen)  # a final observation may be anything
        elif self._has_fillers or not (self._has_copies or self._mode is not AutoresetMode.SAME_STEP):
            raise ValueError(
                "This vector environment can reset only all its copies, or those that have ended."
            )
        else:
            self._check.before(flags)
            observations, info = _checked(self._vector.reset(options=_ResetOptions(flags.copy())), RESET)
            self._check.after()
            if self._is_pool:  # it returns only those rows
                place = np.zeros(len(flags), dtype=int)
                place[info["env_id"]] = range(len(chosen))
                observations, info = _row(observations, place), _row(info, place)
            self._write(chosen, observations, info)
        self._over[flags], self._filling[:] = False, self._filling & ~flags.all()

    def _observe(self) -> dict[str, Any]:
        entries = self._slots.read()
        return {**entries, "mask": torch.from_numpy(~self._filling)} if self._has_fillers else entries

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None and not self._is_pool:  # a pool is seeded when it is made
            self._seeds[:] = [seeds_from(seed, len(self._over)) if self._has_copies else seed]

    def running_statistics(self, make: Callable[[], Any]) -> dict[str, str]:
        found = running_statistics(self._vector, make)
        if self._has_copies:
            make_copy = self._vector.unwrapped.env_fns[0]
            found |= running_statistics(copy := make_copy(), make_copy)
            copy.close()
        return found

    def translator(self) -> Translator:
        observed, actions = self._vector.single_observation_space, self._vector.single_action_space
        return _GymTranslator(AgentSlots(observed, actions, (1,), **self._options))

    def render(self) -> Any:
        frames = self._vector.render()
        return None if frames is None else frames[0]

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._vector.close()
        super().close(raise_if_closed=raise_if_closed)


class _ResetOptions(dict[str, Any]):
    """Gymnasium's batches pop ``reset_mask``, and its wrappers look for it afterwards. Here they find it."""

    def __init__(self, flags: np.ndarray) -> None:
        super().__init__(reset_mask=flags)
        self._flags = flags

    def __contains__(self, name: object) -> bool:
        return name == "reset_mask" or super().__contains__(name)

    def __missing__(self, name: str) -> np.ndarray:
        return {"reset_mask": self._flags}[name]

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name, *([self._flags] if name == "reset_mask" else default))


def _require_final_observation(observations: Any, info: Any, row: int) -> None:
    if "final_obs" not in info:
        raise ValueError('A truncated episode needs its last observation in info["final_obs"].')
    firsts, finals = (_arrays_in(_row(each, row)) for each in (observations, info["final_obs"]))
    if any(np.shares_memory(first, final) for first in firsts for final in finals):
        raise ValueError(_OVERWRITTEN)


def _arrays_in(value: Any) -> list[Any]:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else None
    return [value] if parts is None else [array for part in parts for array in _arrays_in(part)]


def _checked(result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    """`checked_result`, with the ``info`` by name even if `DictInfoToList` has made it a list."""
    *rest, info = checked_result(result, names)
    if isinstance(info, list):
        listed = dict.fromkeys(name for own in info for name in own)
        has = {f"_{name}": [name in own for own in info] for name in listed}
        info = {name: [own.get(name) for own in info] for name in listed} | has
    return *rest, info


def _asker(vector: Any, has_copies: bool) -> Callable[[], Any] | None:
    """Return the function that gives each copy's ``action_masks``, if there are any."""
    base = vector.unwrapped
    if has_copies and base.call("has_wrapper_attr", "action_masks")[0]:
        return lambda: base.call("action_masks")
    return getattr(vector, "action_masks", None) or getattr(base, "action_masks", None)


def _row(batch: Any, row: Any) -> Any:
    """Take one copy's part of observations or of an info, in which ``_name`` says who has ``name``."""
    if isinstance(batch, Mapping):
        absent = {name for name in batch if (has := batch.get(f"_{name}")) is not None and not has[row]}
        absent |= {f"_{name}" for name in batch}
        return {name: _row(part, row) for name, part in batch.items() if name not in absent}
    if isinstance(batch, tuple):
        return tuple(_row(part, row) for part in batch)
    return batch[row] if isinstance(batch, list) or np.ndim(batch) else batch
