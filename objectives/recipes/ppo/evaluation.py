"""Measuring a policy, and reading one back from its run folder."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.networks import make_actor
from objectives.recipes.ppo.parts import build_env, build_policy
from objectives.recipes.ppo.policy import Policy
from objectives.recipes.run import RunError, choose_device
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.files import read_json

_MAX_EPISODE_STEPS = 10_000  # some environments have no limit of their own


@torch.no_grad()
def episode_returns(env: EnvBase, policy: Callable[[TensorDictBase], TensorDictBase]) -> torch.Tensor:
    """The return of one episode in each of `env`'s copies, under the policy's likeliest actions.

    `env` is one of `objectives_envs`. Taking each copy's first episode keeps short ones from counting more
    often.
    """
    state = env.reset()
    returns, finished = torch.zeros_like(state["episode_return"]), torch.zeros_like(state["done"])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        for _ in range(_MAX_EPISODE_STEPS):
            step, state = env.step_and_maybe_reset(policy(state))
            returns = torch.where(finished, returns, step["next", "episode_return"])
            finished |= step["next", "done"]
            if finished.all():
                break
    return returns.squeeze(-1)


def measure(config: PPOConfig, policy: Policy, *, name: str = "eval_return") -> dict[str, float]:
    """The mean return and its standard error, on episodes that depend only on ``--seed``."""
    env = build_env(config, num_envs=config.eval_episodes, device=policy.version.device, seed=config.seed)
    with contextlib.closing(env):
        returns = episode_returns(env, policy)
    error = returns.std().item() / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
    return {name: returns.mean().item(), f"{name}_stderr": error}


def load_policy(folder: str | Path, *, device: str = "cpu") -> Policy:
    """The policy in a run's last checkpoint. It maps raw observations to actions."""
    folder = Path(folder)
    config = PPOConfig.from_json(read_json(folder / "config.json"))
    checkpoint = require_checkpoint(folder)
    with contextlib.closing(build_env(config, num_envs=1, device=choose_device(device))) as env:
        policy = build_policy(
            config, env, make_actor(env, hidden=config.hidden, tanh=config.tanh, bf16=config.bf16)
        )
    try:
        policy.load_state_dict(checkpoint["shared"]["policy"])
    except RuntimeError as error:
        raise RunError(
            f"the policy in {folder} does not fit its config.json. Undo any edit of that file."
        ) from error
    return policy


def evaluate(config: PPOConfig) -> dict[str, Any]:
    """``objectives evaluate``: measure the last checkpoint of the run in ``config.out``."""
    assert config.out is not None
    policy = load_policy(config.out, device=config.device)
    return {**measure(config, policy), "frames": int(policy.version) * config.frames_per_batch}
