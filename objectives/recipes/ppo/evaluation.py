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
from objectives.recipes.ppo.environment import build_env, reporting_failures
from objectives.recipes.ppo.policy import Acting, build_actors, build_policy
from objectives.recipes.run import RunError, choose_device
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.errors import note

MOST_STEPS = 100_000  # of an episode, unless the environment declares more; some never end


@torch.no_grad()
def episode_returns(env: EnvBase, policy: Callable[[TensorDictBase], TensorDictBase]) -> torch.Tensor:
    """Play one episode in each of `env`'s copies with the policy's likeliest actions, and return the returns.

    `env` is one of `objectives_envs`. Only each copy's first episode counts, or short episodes would count
    more often. The result has the shape ``[num_envs]``. It is NaN for an episode that has not ended after
    100,000 steps, or after the environment's own limit if that is higher.

    >>> from objectives.recipes.ppo import make_actor
    >>> from objectives_envs import make_env
    >>> env = make_env("golf", num_envs=3, seed=0)
    >>> episode_returns(env, make_actor(env)).shape
    torch.Size([3])
    """
    state = env.reset()
    returns, finished = torch.zeros_like(state["episode_return"]), torch.zeros_like(state["done"])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        for _ in range(max(MOST_STEPS, getattr(env, "step_limit", None) or 0)):
            step, state = env.step_and_maybe_reset(policy(state))
            returns = torch.where(finished, returns, step["next", "episode_return"])
            finished |= step["next", "done"]
            if finished.all():
                break
    return returns.where(finished, torch.nan).squeeze(-1)


def measure(config: PPOConfig, policy: Acting, *, name: str = "eval_return") -> dict[str, float]:
    """Evaluate `policy`, and return the mean return and its standard error. ``--seed`` fixes the episodes."""
    env = build_env(config, num_envs=config.eval_episodes, device=policy.version.device, seed=config.seed)
    modes = [(module, module.training) for module in policy.modules()]
    with contextlib.closing(env), reporting_failures("in the evaluation, "):
        returns = episode_returns(env, policy.eval())
    for module, training in modes:
        module.training = training
    if unfinished := int(returns.isnan().sum()):
        note(
            f"{name} is unknown: {unfinished} of {len(returns)} episodes did not end in {MOST_STEPS:,} "
            "steps, or paid NaN. To end them, wrap the environment in a TimeLimit, or for a Gymnasium id "
            """pass --env-kwargs '{"max_episode_steps": 1000}'."""
        )
    error = returns.std().item() / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
    return {name: returns.mean().item(), f"{name}_stderr": error}


def load_policy(
    folder: str | Path,
    *,
    device: str = "cpu",
    env: str | Callable[..., Any] | None = None,
    network: str | Callable[..., Any] | None = None,
    trust_code: bool = False,
) -> Acting:
    """Load the policy from a run's last checkpoint. Its `act` maps an observation to an action.

    Args:
        env: Your own copy of the run's environment, as a function or a name. A lambda has to be given again.
        network: Your own copy of the run's network.
        trust_code: Import the code that the folder names, although you have not trained with it.

    Returns:
        A TensorDict module in eval mode, with its normalisers inside, and with `act`, `reset` and `export`.

    >>> import tempfile
    >>> from objectives.recipes.ppo import train
    >>> folder = tempfile.TemporaryDirectory()
    >>> config = PPOConfig(frames=64, frames_per_batch=64, trace=False, progress=False, out=folder.name)
    >>> summary = train(config)
    >>> from objectives_envs import make_env
    >>> sorted(load_policy(config.out).act(make_env("golf").reset()["observation"][0]).keys())
    ['aim', 'club', 'power']
    >>> folder.cleanup()
    """
    given: dict[str, Any] = {name: f for name, f in {"env": env, "network": network}.items() if f is not None}
    config = PPOConfig.from_folder(folder, trust_code=trust_code, ray_address=None, **given)
    checkpoint = require_checkpoint(Path(folder).expanduser())
    one = build_env(config, num_envs=1, device=choose_device(device), rewards_matter=False)
    with contextlib.closing(one):
        policy = build_policy(config, one, build_actors(config, one))
        policy.translator, policy.example = one.translator(), one.observation_spec.zero()
    try:
        policy.load_state_dict(checkpoint["shared"]["policy"])
    except RuntimeError as error:
        raise RunError(
            f"the policy in {folder} does not fit its config.json. Undo any edit of that file."
        ) from error
    return policy.eval()


def evaluate(config: PPOConfig) -> dict[str, Any]:
    """Measure the last checkpoint of the run in ``config.out``, as ``objectives evaluate`` does.

    Returns:
        ``eval_return``, the mean return of ``config.eval_episodes`` episodes, ``eval_return_stderr``, its
        standard error, and ``frames``, the steps that the policy was trained on.

    >>> import tempfile
    >>> from objectives.recipes.ppo import train
    >>> folder = tempfile.TemporaryDirectory()
    >>> config = PPOConfig(frames=64, frames_per_batch=64, trace=False, progress=False, out=folder.name)
    >>> summary = train(config)
    >>> evaluate(config)["eval_return"] == summary["eval_return"]
    True
    >>> folder.cleanup()
    """
    config = config.as_trained()
    assert config.out is not None
    network = None if config.network == "auto" else config.network
    policy = load_policy(config.out, device=config.device, env=config.env, network=network)
    return {**measure(config, policy), "frames": int(policy.version) * config.frames_per_batch}
