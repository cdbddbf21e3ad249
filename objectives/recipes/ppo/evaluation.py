"""Measuring a policy, and reading one back from its run folder."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from objectives._utils.preserve import preserved
from objectives.networks.specs import group_of
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.environment import build_env, reporting_failures
from objectives.recipes.ppo.policy import Acting, build_actors, build_policy
from objectives.recipes.ppo.video import film
from objectives.recipes.run import Run, RunError, choose_device
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.errors import first_line, note
from objectives.recipes.run.restoring import RandomState
from objectives.recipes.run.session import seed_everything
from objectives_envs.base import SUCCESS, BatchEnv

MOST_STEPS = 100_000  # of an episode, unless the environment declares more; some never end
_BEST = "best_policy.pt"


def episode_returns(
    env: EnvBase, policy: Callable[[TensorDictBase], TensorDictBase], *, max_steps: int | None = None
) -> torch.Tensor:
    """Play one episode in each of `env`'s copies with the policy's likeliest actions, and return the returns.

    Only each copy's first episode counts, or short episodes would count more often. With several agents, the
    return is their mean.

    Args:
        env: Any TorchRL environment. The result has its batch size.
        max_steps: Cut the episodes here, for a task that never ends. Otherwise an episode that has not ended
            after 100,000 steps, or after the environment's own limit if that is higher, has the return NaN.

    Examples:
        >>> from objectives.networks import make_actor
        >>> from objectives_envs import make_env
        >>> env = make_env("golf", num_envs=3, seed=0)
        >>> episode_returns(env, make_actor(env)).shape
        torch.Size([3])
    """
    return _first_episodes(env, policy, max_steps)[0]


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def _first_episodes(env: Any, policy: Any, max_steps: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each copy's return, and its ``is_success``, which is NaN where ``info`` had none."""
    for key, spec in env.full_reward_spec.items(True, True):
        if (parts := spec.shape[env.ndim + (group_of(key, env) is not None) :]).numel() > 1:
            raise ValueError(f"A reward must be one number, but {key!r} has the shape {list(parts)}. Sum it.")
    state, is_ours = env.reset(), isinstance(env, BatchEnv)

    def per_copy(step: TensorDictBase, keys: list[Any]) -> torch.Tensor:
        return torch.cat([step["next", key].reshape(*env.batch_size, -1) for key in keys], -1)

    ends = ["done"] if "done" in env.done_keys else env.done_keys
    returns = torch.zeros(env.batch_size, device=state[ends[0]].device)
    finished, success = torch.zeros_like(returns, dtype=torch.bool), torch.full_like(returns, torch.nan)
    for _ in range(max_steps or max(MOST_STEPS, (is_ours and env.step_limit) or 0)):
        step, state = env.step_and_maybe_reset(policy(state))
        returns += per_copy(step, env.reward_keys or ["reward"]).float().mean(-1).masked_fill(finished, 0)
        endings = env.take_endings() if is_ours else {}
        if (sums := next((endings[name] for name in SUCCESS if name in endings), None)) is not None:
            success = success.where(finished, (sums[:, 0] / sums[:, 1]).float().to(success.device))
        finished |= per_copy(step, ends).any(-1)
        if finished.all():
            break
    return returns if max_steps else returns.where(finished, torch.nan), success


def measure(config: PPOConfig, policy: Acting, *, name: str = "eval_return") -> dict[str, float]:
    """Evaluate `policy` in new copies of the environment, and return the mean return and its standard error.

    ``--seed`` fixes the episodes. The global random state is left as it was.
    """
    if not config.eval_episodes:
        return {}
    with preserved(policy), _own_random_state(config.seed, policy.version.device):
        env = build_env(config, num_envs=config.eval_episodes, device=policy.version.device, seed=config.seed)
        with contextlib.closing(env):
            return _measure_in(env, policy.eval(), config.eval_episodes, name)


def _measure_in(env: EnvBase, policy: Acting, episodes: int, name: str) -> dict[str, float]:
    with reporting_failures("in the evaluation, "):
        rounds = [_first_episodes(env, policy) for _ in range(0, episodes, env.batch_size[0])]
    returns, success = (torch.cat(each)[:episodes].cpu() for each in zip(*rounds, strict=True))
    if unfinished := int(returns.isnan().sum()):
        note(
            f"{name} is unknown: {unfinished} of {episodes} episodes did not end in {MOST_STEPS:,} steps, or "
            "paid NaN. To end them, add a TimeLimit or TorchRL's StepCounter, or for a Gymnasium id "
            """pass --env-kwargs '{"max_episode_steps": 1000}'."""
        )
    error = returns.std().item() / math.sqrt(episodes) if episodes > 1 else math.nan
    # Some tasks mention success only when there is one.
    rate = (
        {}
        if success.isnan().all()
        else {name.replace("return", "success"): success.nansum().item() / episodes}
    )
    return {name: returns.mean().item(), f"{name}_stderr": error, **rate}


@contextlib.contextmanager
def _own_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """An environment may draw from the global generators, which training draws from too."""
    generators = RandomState(device)
    before = generators.state_dict()
    seed_everything(seed)
    try:
        yield
    finally:
        generators.load_state_dict(before)


def measure_if_due(config: PPOConfig, policy: Acting, run: Run) -> dict[str, float]:
    """Call after an update. If ``--eval-every`` says so, measure the policy, and keep the best yet."""
    every, frames = config.eval_every, (run.iteration + 1) * config.frames_per_batch
    if every is None or (frames % every >= config.frames_per_batch and frames < config.frames):
        return {}
    found = measure(config, policy)
    if found["eval_return"] > run.summary.get("best_eval_return", -math.inf):
        run.save(_BEST, policy.state_dict())
        run.summary.update(best_eval_return=found["eval_return"], best_frames=frames)
    return found


def load_policy(
    folder: str | Path,
    *,
    best: bool = False,
    device: str = "cpu",
    env: str | Callable[..., Any] | None = None,
    network: str | Callable[..., Any] | None = None,
    trust_code: bool = False,
) -> Acting:
    """Load the policy from a run's last checkpoint. Its `act` maps an observation to an action.

    Args:
        best: Load the best policy that ``--eval-every`` found instead.
        env: Your own copy of the run's environment, as a function or a name. A lambda has to be given again.
        network: Your own copy of the run's network.
        trust_code: Import the code that the folder names, although you have not trained with it.

    Returns:
        A TensorDict module in eval mode, with its normalisers inside, and with `act`, `reset` and `export`.

    Examples:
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
    state = _saved_policy(Path(folder).expanduser(), best)
    one = build_env(config, num_envs=1, device=choose_device(device), rewards_matter=False)
    with contextlib.closing(one):
        policy = _rebuilt(config, one, state)
        policy.translator, policy.example = one.translator(), one.observation_spec[:1].zero()
    policy.translator.keep_only(policy.in_keys)
    return policy


def _saved_policy(folder: Path, best: bool) -> dict[str, torch.Tensor]:
    if not best:
        return require_checkpoint(folder)["shared"]["policy"]
    if not (folder / _BEST).exists():
        raise RunError(f"{folder} has no {_BEST}. A run keeps its best policy only with --eval-every.")
    try:
        return torch.load(folder / _BEST, weights_only=True)
    except Exception as error:  # a damaged file raises almost anything
        raise RunError(f"cannot read {folder / _BEST}: {first_line(error)}") from error


def _rebuilt(config: PPOConfig, env: EnvBase, state: dict[str, torch.Tensor]) -> Acting:
    policy = build_policy(config, env, build_actors(config, env))
    try:
        policy.load_state_dict(state)
    except RuntimeError as error:
        raise RunError(
            f"the policy in {config.out} does not fit its config.json. Undo any edit of that file."
        ) from error
    return policy.eval()


def evaluate(config: PPOConfig, *, best: bool = False, video: str | Path | None = None) -> dict[str, Any]:
    """Measure the last checkpoint of the run in ``config.out``, as ``objectives evaluate`` does.

    Args:
        best: Measure the best policy that ``--eval-every`` found instead.
        video: Also film one episode into this file, which ends in .mp4, .webm or .gif.

    Returns:
        ``eval_return``, the mean return of ``config.eval_episodes`` episodes, ``eval_return_stderr``, its
        standard error, and ``frames``, the steps that the policy was trained on.

    Examples:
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
    config = dataclasses.replace(config, eval_episodes=config.eval_episodes or PPOConfig.eval_episodes)
    assert config.out is not None
    state, device = _saved_policy(config.out, best), choose_device(config.device)
    build = functools.partial(build_env, config, device=device, seed=config.seed)
    results: dict[str, Any] = {"frames": int(state["version"]) * config.frames_per_batch}
    if video is not None:
        with (
            _own_random_state(config.seed, device),
            contextlib.closing(build(num_envs=1, render=True)) as env,
        ):
            film(env, _rebuilt(config, env, state), Path(video).expanduser())
        results["video"] = str(video)
    with (
        _own_random_state(config.seed, device),
        contextlib.closing(build(num_envs=config.eval_episodes)) as env,
    ):
        with torch.random.fork_rng([]):  # so that the episodes are those of `measure`
            policy = _rebuilt(config, env, state)
        return {**_measure_in(env, policy, config.eval_episodes, "eval_return"), **results}
