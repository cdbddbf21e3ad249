"""Finds out what an environment does not declare, from its wrappers or by playing a few steps."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_STEPS = 8  # of each trial episode


def step_limit(env: Any) -> int | None:
    """The longest episode that a Gymnasium or PettingZoo environment declares, if it declares one."""
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    names = ("_max_episode_steps", "max_episode_steps", "max_cycles", "max_steps")
    limits = [getattr(layer, "__dict__", {}).get(name) for layer in (*_layers(env), spec) for name in names]
    return max((limit for limit in limits if isinstance(limit, int)), default=None)


def running_statistics(env: Any, make: Callable[[], Any]) -> dict[str, str]:
    """Find out whether wrappers change ``"observations"`` or ``"rewards"`` by what earlier episodes held.

    Gymnasium's own are known by their class. If there are others, two more copies from `make` each play a
    few steps. One of them sees distorted data in between, and a wrapper that learns from it then differs.

    Returns:
        For each of the two that is changed, the names of the wrappers that may be the cause.
    """
    from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

    known = {
        "observations": (NormalizeObservation, vector.NormalizeObservation),
        "rewards": (NormalizeReward, vector.NormalizeReward),
    }
    found = {
        what: type(layer).__name__
        for layer in _layers(env)
        for what, kind in known.items()
        if isinstance(layer, kind) and getattr(layer, "update_running_mean", True)
    }
    own = [
        type(w).__name__
        for w in _wrappers(env)
        if not type(w).__module__.startswith(("gymnasium.", "pettingzoo."))
    ]
    if own:
        (first, last), (other_first, other_last) = (_trial(make(), distort) for distort in (False, True))
        for what in ("observations", "rewards"):
            if first[what] == other_first[what] and last[what] != other_last[what]:  # so it is not noise
                found.setdefault(what, " or ".join(own))
    return found


def overwrites_final_observation(env: Any) -> bool:
    """Whether a reset changes the arrays that the step before it returned. This closes `env`."""
    with contextlib.closing(env), contextlib.suppress(Exception):  # it may refuse a random action
        env.reset(seed=0)
        for time in range(_STEPS):
            observation, _, terminated, truncated, _ = env.step(_sample(env.action_space, time))
            if terminated or truncated:
                break
        shown = pickle.dumps(observation)
        env.reset()
        return pickle.dumps(observation) != shown
    return False


def _layers(env: Any) -> Iterator[Any]:
    while hasattr(env, "step"):
        yield env
        env = getattr(env, "__dict__", {}).get("env")


def _wrappers(env: Any) -> list[Any]:
    def is_wrapper(layer: Any) -> bool:
        return any(
            kind.__name__ in ("Wrapper", "VectorWrapper", "BaseParallelWrapper")
            for kind in type(layer).__mro__
        )

    return list(itertools.takewhile(is_wrapper, _layers(env)))


def _trial(env: Any, distort: bool) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Play one episode four times, and return what the first and the last showed."""
    inner, shift = _wrappers(env)[-1].env, 0
    reset, step = inner.reset, inner.step

    def shifted_reset(*args: Any, **kwargs: Any) -> Any:
        observation, info = reset(*args, **kwargs)
        return _shifted(observation, shift), info

    def shifted_step(action: Any) -> Any:
        observation, reward, *rest = step(action)
        return _shifted(observation, shift), _shifted(reward, shift + 1, is_reward=True), *rest  # not all 0

    inner.reset, inner.step = shifted_reset, shifted_step
    with contextlib.closing(env):
        first, shift = _play(env), 50 * distort
        _play(env)
        shift = 0
        _play(env)  # a wrapper may remember the last episode's final step, and that is no statistic
        return first, _play(env)


def _play(env: Any) -> dict[str, bytes]:
    shown = {"observations": b"", "rewards": b""}
    with contextlib.suppress(Exception):  # it may refuse a random action
        shown["observations"] += pickle.dumps(env.reset(seed=0)[0])
        for time in range(_STEPS):
            spaces = env.action_space
            action = (
                {a: _sample(spaces(a), time) for a in env.agents}
                if callable(spaces)
                else _sample(spaces, time)
            )
            observation, reward, terminated, truncated, _ = env.step(action)
            shown["observations"] += pickle.dumps(observation)
            shown["rewards"] += pickle.dumps(reward)
            if not env.agents if callable(spaces) else np.any(terminated | truncated):
                break
    return shown


def _sample(space: Any, seed: int) -> Any:
    space.seed(seed)
    return space.sample()


def _shifted(value: Any, shift: int, *, is_reward: bool = False) -> Any:
    """Choices and masks stay as they are."""
    if isinstance(value, Mapping):
        return {
            k: v if k == "action_mask" else _shifted(v, shift, is_reward=is_reward) for k, v in value.items()
        }
    if isinstance(value, tuple):
        return tuple(_shifted(each, shift) for each in value)
    is_numbers = isinstance(value, np.ndarray) and (value.dtype.kind == "f" or value.dtype == np.uint8)
    return value + shift if is_reward or is_numbers else value
