"""Control environments by name, or from a function."""

import copy
import functools
import importlib.util
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from objectives_envs.base import BatchEnv
from objectives_envs.golf import Golf
from objectives_envs.gym.batch import GymBatch
from objectives_envs.multi_agent.vmas import VmasBatch
from objectives_envs.multi_agent.zoo import ZooBatch


def make_env(
    name: str | Callable[..., Any],
    *,
    num_envs: int = 1,
    device: torch.device | str = "cpu",
    seed: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    flatten: bool = True,
) -> BatchEnv:
    """Build `num_envs` environments as one batch.

    Args:
        name: ``"golf"``, a Gymnasium id such as ``"CartPole-v1"``, ``"vmas:"`` and a VMAS scenario, or a
            function that returns a Gymnasium environment or a PettingZoo parallel one.
        kwargs: Arguments for the environment.
        flatten: See `GymBatch`.

    Raises:
        ValueError: If there is no such environment, or its spaces are not supported.
        ModuleNotFoundError: If it needs an extra, which the message names.

    >>> make_env("golf", num_envs=4, seed=0).rollout(3).shape
    torch.Size([4, 3])
    """
    if num_envs < 1:
        raise ValueError(f"num_envs must be 1 or more, but is {num_envs}.")
    env: BatchEnv
    kwargs = kwargs or {}
    if name == "golf":
        env = Golf(num_envs, device=device, **kwargs)
    elif isinstance(name, str) and name.startswith("vmas:"):
        _require("vmas", "marl", name)
        env = VmasBatch(name.removeprefix("vmas:"), num_envs, device=device, **kwargs)
    else:
        _require("gymnasium", "train", str(name))
        make = functools.partial(make_copy, name, kwargs)
        first = make()
        copies = itertools.chain([first], iter(make, None))
        env = _batch_class(first)(functools.partial(next, copies), num_envs, device=device, flatten=flatten)
    env.set_seed(seed)
    return env


def make_copy(name: str | Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """Make one Gymnasium or PettingZoo environment, from a Gymnasium id or a function."""
    make = functools.partial(_make_by_id, name) if isinstance(name, str) else name
    return make(**copy.deepcopy(kwargs))


def _batch_class(env: Any) -> type[GymBatch] | type[ZooBatch]:
    import gymnasium

    if isinstance(env, gymnasium.Env):
        return GymBatch
    if hasattr(env, "agent_iter"):
        raise ValueError("The function returns a turn-based PettingZoo environment. Return its parallel_env.")
    if callable(getattr(env, "action_space", None)):
        return ZooBatch
    wanted = "one Gymnasium or PettingZoo parallel environment"
    raise ValueError(f"The function must return {wanted}, not a {type(env).__name__}.")


def _make_by_id(name: str, /, **kwargs: Any) -> Any:
    import gymnasium

    if name in gymnasium.registry and ".mujoco." in str(gymnasium.registry[name].entry_point):
        _require("mujoco", "mujoco", name)
        _warn_once_for_mujoco()
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ModuleNotFoundError(f"The environment {name!r} cannot be loaded: {_one_line(error)}") from error
    except gymnasium.error.Error as error:
        choices = "Use golf, a Gymnasium id, vmas:SCENARIO, or file.py:function."
        raise ValueError(f"Unknown environment {name!r}. {_one_line(error)} {choices}") from error


def _warn_once_for_mujoco() -> None:
    """Left alone, MuJoCo repeats each warning for every copy, and logs it to a file in the working folder."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(functools.cache(logging.getLogger("mujoco").warning))


def _require(module: str, extra: str, name: str) -> None:
    if importlib.util.find_spec(module) is None:
        fix = (
            f'It comes with the "{extra}" extra of tdobjectives: run pip install ".[{extra}]" in a checkout.'
        )
        raise ModuleNotFoundError(f"The environment {name!r} needs {module}. {fix}", name=module)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
