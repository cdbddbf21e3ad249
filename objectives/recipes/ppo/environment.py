"""Builds the environment of ``--env``, and tells the user what went wrong in it and at which step."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from objectives._utils.extras import require
from objectives._utils.keys import path, show
from objectives._utils.numerics import align
from objectives.networks.inputs import all_observed, inputs_of
from objectives.networks.specs import Group, group_of, has_agents, has_state, key_in
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.run import RunError, import_function
from objectives.recipes.run.errors import first_line
from objectives.recipes.run.functions import is_simulator
from objectives_envs import make_env
from objectives_envs.base import failure_of
from objectives_envs.registry import maker

_CONSEQUENCES = {
    "observations": "the trained policy would later see other numbers",
    "rewards": "the reported returns would not be the task's",
}


def build_env(
    config: PPOConfig,
    *,
    num_envs: int,
    device: torch.device,
    seed: int | None = None,
    rewards_matter: bool = True,
    render: bool = False,
) -> EnvBase:
    """Build `num_envs` copies of the environment that ``--env`` names, as one TorchRL batch.

    A wrapper that normalises by running statistics is refused, since nothing could save those. Pass
    ``rewards_matter=False`` to accept one that changes only the rewards.
    """
    name = getattr(config.env, "__name__", config.env)
    source, kwargs = env_source(config.env), json.loads(cast(str, config.env_kwargs or "{}"))
    options: dict[str, Any] = {"num_envs": num_envs, "device": device, "render": render}
    flatten = config.network == "mlp" and not (config.actor_inputs or config.critic_inputs)
    try:
        with torch.random.fork_rng([]):  # TorchRL's environments seed the global generator
            env = make_env(source, kwargs=kwargs, flatten=flatten, seed=seed, **options)
            statistics = env.running_statistics(maker(source, kwargs, seed=None, **options))
    except ModuleNotFoundError:
        raise
    except ValueError as error:
        raise RunError(first_line(error)) from error
    except Exception as error:  # whatever the user's function raises, or an argument that it lacks
        raise RunError(f"cannot make {name}: {type(error).__name__}: {first_line(error)}") from error
    for what, wrapper in statistics.items():
        if rewards_matter or what == "observations":
            env.close()
            raise RunError(
                f"the wrapper {wrapper} changes {what} by running statistics, which a run cannot save, so "
                f"{_CONSEQUENCES[what]}. Remove it from {name}: --normalize-{what} does that job by default."
            )
    if config.recipe == "mappo" and not has_agents(env):
        raise RunError(f"{name} has a single agent. Train it with ppo, or use --env vmas:SCENARIO.")
    return env


def input_names(config: PPOConfig, env: EnvBase, group: Group, reader: str) -> Any:
    """Return the ``inputs`` of the ``"actor"`` or the ``"critic"``. By default they see all that is shown."""
    if (names := getattr(config, f"{reader}_inputs")) is None:
        sees_state = reader == "critic" and config.recipe == "mappo" and has_state(env)
        return None if sees_state else all_observed(env, group)
    try:
        inputs_of(env, group, names)
    except ValueError as error:
        raise RunError(str(error).replace("The inputs", f"--{reader}-inputs")) from error
    return names


def env_source(name: str | Callable[..., Any]) -> str | Callable[..., Any]:
    """Import the function that ``--env`` names. Return other names, such as ``module:id``, as they are."""
    if not isinstance(name, str) or ":" not in name or is_simulator(name):
        return name
    where, _, last = name.rpartition(":")
    if not all(part.isidentifier() for part in last.split(".")):
        return name
    try:
        function = import_function(name, "--env")
    except RunError:
        if where.endswith(".py") or not _is_registered(last):
            raise
        return name
    return name if _is_registered(last) and not where.endswith(".py") else function


def _is_registered(name: str) -> bool:
    return any(spec.name == name for spec in require("gymnasium", "train").registry.values())


@contextlib.contextmanager
def reporting_failures(when: str = "") -> Iterator[None]:
    """Turn an exception from the environment into a message."""
    try:
        yield
    except Exception as error:
        if (failure := failure_of(error)) is None:
            raise
        raise RunError(f"{when}{failure}.") from error


def require_finite(rollout: TensorDictBase, env: EnvBase, *, steps_before: int | None) -> TensorDictBase:
    """Refuse a NaN or an infinity before anything learns from it. `steps_before` is None for a worker's."""
    shown = env.observation_spec.keys(True, True)
    observed = [key for key in shown if key != "episode_return" and "info" not in path(key)[:2]]
    for key in [*(("next", key) for key in (*env.reward_keys, *observed)), *observed]:
        entry = rollout.get(key)
        if not entry.is_floating_point() or (bad := ~entry.isfinite()).count_nonzero() == 0:
            continue
        is_next = isinstance(key, tuple) and key[0] == "next"
        name = key[1] if is_next else key
        if is_next and name in observed:  # after the end nothing reads it
            ended = rollout.get(
                ("next", key_in(group_of(name, env), "terminated")), rollout["next", "terminated"]
            )
            bad &= ~align(ended.squeeze(-1), bad)
        if bad.any():
            time, copy = bad.movedim(1, 0).nonzero()[0, :2].tolist()
            step = f"{'step' if is_next else 'reset before step'} {(steps_before or 0) + time + 1}"
            whose = f"copy {copy}" + (", counted in a worker's batch" if steps_before is None else "")
            value = torch.masked_select(entry[copy, time], bad[copy, time])[0].item()
            raise RunError(
                f"the environment's {step} ({whose}) gave {value} as {show(name)}. It must be finite."
            )
    return rollout
