"""Control environments by name, or from a function."""

import copy
import difflib
import functools
import importlib.util
import inspect
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from objectives_envs.base import BatchEnv
from objectives_envs.golf import Golf
from objectives_envs.gym.batch import GymBatch
from objectives_envs.multi_agent.vmas import VmasBatch
from objectives_envs.multi_agent.zoo import ZooBatch
from objectives_envs.torchrl_batch import TorchRLBatch


def make_env(
    name: str | Callable[..., Any],
    *,
    num_envs: int = 1,
    device: torch.device | str = "cpu",
    seed: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    flatten: bool = True,
    render: bool = False,
) -> BatchEnv:
    """Build `num_envs` environments as one batch.

    Args:
        name: ``"golf"``, a Gymnasium id such as ``"CartPole-v1"``, ``"vmas:SCENARIO"``, ``"envpool:ID"``,
            or a function that returns an environment of Gymnasium, PettingZoo or TorchRL. A function is given
            `num_envs`, `device` and a seed if it has such parameters. A batch that it returns keeps its size.
        kwargs: Arguments for the environment.
        flatten: See `GymBatch`.
        render: Ask for ``render_mode="rgb_array"``, so that the batch's `render` gives pictures.

    Raises:
        ValueError: If there is no such environment, or its spaces are not supported.
        ModuleNotFoundError: If it needs an extra, which the message names.

    Examples:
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
        make = maker(name, kwargs, num_envs=num_envs, device=device, seed=seed, render=render)
        first = make()
        make = functools.partial(next, itertools.chain([first], iter(make, None)))
        is_cartpole = name in ("CartPole-v0", "CartPole-v1") and kwargs.keys() <= {"max_episode_steps"}
        if isinstance(first, EnvBase):
            env = TorchRLBatch(make, num_envs, device=device)
        else:
            kind = _batch_class(first, is_cartpole and not render)
            env = kind(make, num_envs, device=device, flatten=flatten)
    env.set_seed(seed)
    return env


def maker(
    name: str | Callable[..., Any],
    kwargs: Mapping[str, Any],
    *,
    num_envs: int,
    device: torch.device | str,
    seed: int | None,
    render: bool = False,
) -> Callable[[], Any]:
    """Return a function that makes what `name` names, with the arguments that it asks for."""
    offered: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
    if isinstance(name, str) and not name.startswith("envpool:"):
        return lambda: _make_by_id(name, **offered | copy.deepcopy(dict(kwargs)))
    make = functools.partial(_make_pool, name.removeprefix("envpool:")) if isinstance(name, str) else name
    parameters = _parameters_of(make)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    asked = {*parameters, *(offered if takes_any else ())} - getattr(make, "keywords", {}).keys()
    seeds = np.random.default_rng(seed)

    def make_one() -> Any:
        known = offered | {"num_envs": num_envs, "device": str(device), "seed": int(seeds.integers(2**30))}
        return make(**{key: known[key] for key in asked & known.keys()} | copy.deepcopy(dict(kwargs)))

    return make_one


def _parameters_of(make: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The metaclass of TorchRL's environments hides their constructors' parameters."""
    kind, given = (make.func, make.args) if isinstance(make, functools.partial) else (make, ())
    if isinstance(kind, type) and issubclass(kind, EnvBase):
        make = functools.partial(kind.__init__, None, *given)  # type: ignore[misc]
    return inspect.signature(make).parameters


def _batch_class(env: Any, is_cartpole: bool) -> Callable[..., BatchEnv]:
    _require("gymnasium", "train", type(env).__name__)
    import gymnasium

    from objectives_envs.gym.cartpole import CartPoleBatch
    from objectives_envs.gym.vector import VectorBatch
    from objectives_envs.multi_agent.turns import TurnBatch

    if isinstance(env, gymnasium.vector.VectorEnv):
        return lambda make, _, **options: VectorBatch(make(), **options)
    if isinstance(env, gymnasium.Env):
        return CartPoleBatch if is_cartpole else GymBatch
    if callable(getattr(env, "action_space", None)):
        return TurnBatch if hasattr(env, "agent_iter") else ZooBatch
    wanted = "an environment of Gymnasium, PettingZoo or TorchRL"
    raise ValueError(f"The function must return {wanted}, not a {type(env).__name__}.")


def _make_pool(name: str, /, *, num_envs: int, seed: int, **kwargs: Any) -> Any:
    _require("envpool", "envpool", f"envpool:{name}")
    import envpool

    if name not in envpool.list_all_envs():
        close = difflib.get_close_matches(name, envpool.list_all_envs())
        raise ValueError(f"EnvPool has no task {name!r}. The nearest names are {close}.")
    return envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, **kwargs)


def _make_by_id(name: str, /, **kwargs: Any) -> Any:
    _require("gymnasium", "train", name)
    import gymnasium

    if name in gymnasium.registry and ".mujoco." in str(gymnasium.registry[name].entry_point):
        _require("mujoco", "mujoco", name)
        _warn_once_for_mujoco()
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ModuleNotFoundError(f"The environment {name!r} cannot be loaded: {_one_line(error)}") from error
    except gymnasium.error.Error as error:
        choices = "Use golf, a Gymnasium id, vmas:SCENARIO, envpool:ID, or file.py:function."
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
