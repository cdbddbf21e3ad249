"""The base of the control environments: many episodes side by side, which restart on their own."""

import abc
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

FLAGS = ("done", "terminated", "truncated")
SUCCESS = ("is_success", "success")  # the names under which a task says that it was solved
_RAISED_IN = "Raised in the environment's "
_MOST_NAMES = 100  # of the numbers in `info`; an environment might make up a name for each episode


def seeds_from(seed: int, count: int) -> list[int]:
    """Derive a seed for each copy. Those of different seeds do not overlap."""
    return np.random.SeedSequence(seed).generate_state(count).tolist()


def failure_of(error: BaseException) -> str | None:
    """Describe an environment's error in one line, with its step and place. Other errors give None."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(_RAISED_IN)]
    if not notes:
        return None
    frame, gist = traceback.extract_tb(error.__traceback__)[-1], " ".join(str(error).split())
    when, place = notes[0].removeprefix(_RAISED_IN), f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"the environment's {when} raised {type(error).__name__}: {gist} ({place})"


class Translator:
    """Converts between an environment's own observations and actions, and a TensorDict with one row."""

    def __init__(self, groups: list[str], spec: Composite) -> None:
        self._level, self._spec = tuple(groups), spec

    def keep_only(self, keys: list[Any]) -> None:
        """From now on, ask only for the parts of an observation that have these keys."""

    def encode(self, observation: Any, info: Any, action_mask: Any) -> TensorDictBase:
        """Convert an observation into the entries that a policy reads."""
        if action_mask is not None:
            raise ValueError("This policy's environment has no action mask, so it cannot take one.")
        observed = torch.as_tensor(observation, dtype=torch.float32, device=self._spec.device)
        shape = self._spec[*self._level, "observation"].shape[1:]
        if observed.shape[-len(shape) :] != shape:  # the normaliser would broadcast it
            raise ValueError(f'"observation" has the shape {tuple(observed.shape)}, not {tuple(shape)}.')
        return TensorDict({(*self._level, "observation"): observed.unsqueeze(0)}, [1])

    def cast(self, tensordict: TensorDictBase) -> None:
        """Give the actions of any batch the types that the environment's own TensorDicts need."""

    def decode(self, tensordict: TensorDictBase) -> Any:
        """Convert the action that a policy has written into the environment's own form."""
        return tensordict[*self._level, "action"][0]


class BatchEnv(EnvBase):
    """An `EnvBase` that holds `num_envs` episodes, with the batch size ``[num_envs]``.

    A subclass sets its specs and says how to `_advance`, `_restart` and `_observe`. This class adds ``done``
    and ``episode_return``, the sum of the episode's rewards so far (of the agents' mean reward, if there are
    several). The step that ends an episode shows its final observation under ``next``.

    A ``recurrent_state`` that the policy writes under ``next``, at the root or in a group of agents, is
    handed to the following step, with an ``is_init`` that is true where it is to be forgotten.
    """

    episode_return: Tensor
    step_limit: int | None = None  # the longest episode, if the environment declares it
    carries_recurrent_state = True  # so an actor with memory needs no transforms here
    render_fps: float = 30
    unclipped_actions: tuple[Any, ...] = ()  # the keys of those that it also takes beyond their bounds
    takes_turns = False  # whether an agent that is masked may be waiting for its move

    def __init__(self, num_envs: int, *, device: torch.device | str, observation: dict[str, Any]) -> None:
        """`observation` has the spec of each entry that `_observe` returns."""
        super().__init__(batch_size=(num_envs,), device=device)
        self.register_buffer("episode_return", torch.zeros(num_envs, 1, device=device))
        flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
        flags = {name: flag.clone() for name in FLAGS}
        self.full_done_spec = Composite(flags, shape=(num_envs,))
        self.observation_spec = Composite(
            observation, episode_return=Unbounded((num_envs, 1)), shape=(num_envs,)
        )
        self._continue_at_reset = False  # set by a subclass that has loaded episodes in flight
        self._lost: Tensor | None = None  # the rows of those that could not be loaded
        self._steps_taken = self._seed = 0
        self._endings: dict[str, Any] = {}
        self._groups_of_agents = [
            name
            for name, spec in self.observation_spec.items()
            if isinstance(spec, Composite) and spec.ndim == 2
        ]
        self._carried: dict[tuple[str, ...], Tensor] = {}

    @abc.abstractmethod
    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        """Apply the actions. Return the reward, ``terminated`` and ``truncated``."""

    @abc.abstractmethod
    def _restart(self, rows: Tensor) -> None:
        """Begin new episodes where `rows`, a boolean ``[num_envs, 1]``, is true."""

    @abc.abstractmethod
    def _observe(self) -> dict[str, Any]:
        """The present observation, in tensors that later steps leave unchanged."""

    def translator(self) -> Translator:
        """Return the converter that lets a policy act on one of this environment's own observations."""
        return Translator(self._groups_of_agents, self.observation_spec)

    def describe_spaces(self) -> dict[str, str]:
        """Describe what a policy relies on and its weights do not hold, such as an action's bounds."""
        return {}

    def running_statistics(self, make: Callable[[], Any]) -> dict[str, str]:
        """Name the wrappers that normalise ``"observations"`` or ``"rewards"``. `make` returns a new copy."""
        return {}

    def render(self) -> Any:
        """Return a picture of the first copy, as ``[height, width, 3]`` bytes, or None if there is none."""

    def take_endings(self) -> dict[str, Tensor]:
        """Return the numbers that ``info`` held at the ends of episodes since the last call, by name.

        Each is ``[num_envs, 2]``: for each copy, the sum of the numbers and their count.
        """
        taken = {name: torch.as_tensor(sums) for name, sums in self._endings.items()}
        self._endings.clear()
        return taken

    def _note_ending(self, row: int, info: Any) -> None:
        for name, number in _numbers_in(info):
            if name not in self._endings and len(self._endings) < _MOST_NAMES:
                self._endings[name] = np.zeros((len(self.episode_return), 2))
            if name in self._endings:
                self._endings[name][row] += number, 1

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        self._seed = self._seed if seed is None else seed
        return super().set_seed(seed, static_seed)

    def save_episodes(self) -> dict[str, Any]:
        """Return what `restore_episodes` needs, besides the `state_dict`, to continue these episodes."""
        return {"steps": self._steps_taken, "carried": dict(self._carried)}

    def restore_episodes(self, saved: dict[str, Any]) -> int:
        """Call before `load_state_dict`. Returns how many episodes the next `reset` must restart."""
        self._steps_taken = saved["steps"]
        self._carried = {key: entry.to(self.device) for key, entry in saved["carried"].items()}
        return self._resume(saved)

    def _resume(self, saved: dict[str, Any]) -> int:
        """By default all episodes restart. With the same seed, they would be the run's first ones again."""
        self._set_seed(int(np.random.SeedSequence([self._seed, saved["steps"]]).generate_state(1)[0]))
        return len(self.episode_return)

    def _team_reward(self, outcome: dict[Any, Tensor]) -> Tensor:
        rewards = [outcome[key] for key in self.reward_keys]
        if len(rewards) == 1 and rewards[0].ndim == 2:
            return rewards[0]
        return torch.cat([reward.reshape(len(reward), -1, 1) for reward in rewards], 1).mean(1)

    def _counted_step(self, step: Callable[..., Any], *args: Any) -> Any:
        """Take a step. If it raises, note the step's number on the error."""
        # Not through `Module.__setattr__`, whose checks cost as much as a cheap step.
        object.__setattr__(self, "_steps_taken", self._steps_taken + 1)
        try:
            return step(*args)
        except Exception as error:
            error.add_note(f"{_RAISED_IN}step {self._steps_taken}")
            raise

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        outcome = self._counted_step(self._advance, tensordict)
        self.episode_return.add_(self._team_reward(outcome).to(self.device))
        return self._as_tensordict({**outcome, "done": outcome["terminated"] | outcome["truncated"]})

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        rows = None if tensordict is None else tensordict.get("_reset", None)
        if rows is None:
            rows = torch.full_like(self.episode_return, not self._continue_at_reset, dtype=torch.bool)
            rows = rows if self._lost is None else rows | self._lost
        first = self._begin(rows)
        if self._continue_at_reset:
            for key, entry in self._carried.items():
                first.set(key, entry | _per_agent(rows, entry) if key[-1] == "is_init" else entry)
        self._continue_at_reset, self._lost = False, None
        return first

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Step, and reset the copies that have ended. It equals TorchRL's method, and is much faster."""
        written, outcome = tensordict.get("next", None), self._step(tensordict)
        following = self._begin(outcome.get("done"))
        if written is None:
            return tensordict.set("next", outcome), following
        tensordict.set("next", written.update(outcome))
        return tensordict, self._carry(tensordict, following)

    @property
    def _step_mdp(self) -> Callable[[TensorDictBase], TensorDictBase]:
        """Make the following step's entries in a `rollout`. TorchRL's own drops the recurrent state."""
        general = super()._step_mdp
        return lambda step: self._carry(step, general(step))

    def _carry(self, step: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        self._carried = {}
        for level in [(), *zip(self._groups_of_agents)]:
            if (state := step.get(("next", *level, "recurrent_state"), None)) is not None:
                is_init = _per_agent(step["next", "done"], state)
                alive = step.get((*level, "mask"), None)
                if alive is not None and (alive.dtype, alive.shape) == (torch.bool, is_init.shape[:-1]):
                    is_init = is_init | ~alive.unsqueeze(-1)
                self._carried |= {(*level, "recurrent_state"): state, (*level, "is_init"): is_init}
        return following.update(self._carried)

    def _begin(self, rows: Tensor) -> TensorDictBase:
        self._reset_rows(rows)
        return self._as_tensordict({name: torch.zeros_like(rows) for name in FLAGS})

    def _reset_rows(self, rows: Tensor) -> None:
        try:
            self._restart(rows)
        except Exception as error:
            error.add_note(f"{_RAISED_IN}reset after step {self._steps_taken}")
            raise
        self.episode_return.masked_fill_(rows, 0.0)

    def _as_tensordict(self, entries: dict[Any, Tensor]) -> TensorDictBase:
        entries = {**self._observe(), "episode_return": self.episode_return.clone(), **entries}
        return TensorDict(entries, self.batch_size, device=self.device)


def _numbers_in(info: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, np.ndarray | np.generic | Tensor) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, Real) and math.isfinite(value):
            yield f"{prefix}{name}", float(value)
        yield from _numbers_in(value, f"{prefix}{name}/")


def _per_agent(rows: Tensor, entry: Tensor) -> Tensor:
    """Expand the flags `rows`, of shape ``[num_envs, 1]``, to the agents of `entry` if it has any."""
    return rows if entry.ndim == 2 else rows.unsqueeze(1).expand(*entry.shape[:2], 1)
