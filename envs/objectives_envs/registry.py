"""Control environments by name."""

import functools
import importlib.util
import logging

import torch

from objectives_envs.base import BatchEnv
from objectives_envs.golf import Golf
from objectives_envs.gym_batch import GymBatch
from objectives_envs.vmas_batch import VmasBatch


def make_env(
    name: str, *, num_envs: int = 1, device: torch.device | str = "cpu", seed: int | None = None
) -> BatchEnv:
    """Build `num_envs` environments as one batch.

    Args:
        name: ``"golf"``, a Gymnasium id such as ``"CartPole-v1"``, or ``"vmas:"`` and a VMAS scenario.

    Raises:
        ValueError: If there is no such environment, or its spaces are not supported.
        ModuleNotFoundError: If it needs an extra, which the message names.

    >>> make_env("golf", num_envs=4, seed=0).rollout(3).shape
    torch.Size([4, 3])
    """
    if num_envs < 1:
        raise ValueError(f"num_envs must be 1 or more, but is {num_envs}.")
    env: BatchEnv
    if name == "golf":
        env = Golf(num_envs, device=device)
    elif name.startswith("vmas:"):
        _require("vmas", "marl", name)
        env = VmasBatch(name.removeprefix("vmas:"), num_envs, device=device)
    else:
        _require("gymnasium", "train", name)
        env = _make_gymnasium(name, num_envs, device)
    env.set_seed(seed)
    return env


def _make_gymnasium(name: str, num_envs: int, device: torch.device | str) -> GymBatch:
    import gymnasium

    if name in gymnasium.registry and ".mujoco." in str(gymnasium.registry[name].entry_point):
        _require("mujoco", "mujoco", name)
        _warn_once_for_mujoco()
    try:
        return GymBatch(
            functools.partial(gymnasium.make, name, disable_env_checker=True), num_envs, device=device
        )
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ModuleNotFoundError(f"The environment {name!r} cannot be loaded: {_one_line(error)}") from error
    except gymnasium.error.Error as error:
        choices = "Use golf, a Gymnasium id, or vmas:SCENARIO."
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
