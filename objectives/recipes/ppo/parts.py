"""From the options to the objects that they describe."""

import json
from collections.abc import Callable
from typing import Any, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from objectives import (
    GAE,
    KL,
    Band,
    Correction,
    Objective,
    PolicyTerm,
    Steps,
    ValueNorm,
    ValueTerm,
    mappo,
    ppo,
)
from objectives._utils.extras import require
from objectives.networks import make_actor
from objectives.networks.actor import body_of
from objectives.networks.specs import Group, groups_of, has_agents, has_state, key_in, reward_key
from objectives.recipes.ppo.config import NETWORKS, PPOConfig
from objectives.recipes.ppo.normalize import NormalizeRollout, RewardScaler, normalizer_for
from objectives.recipes.ppo.policy import Acting, Policy, Team
from objectives.recipes.ppo.values import LearnValueNorm, RecurrentValues
from objectives.recipes.run import Run, RunError, import_function
from objectives.recipes.run.errors import first_line
from objectives_envs import make_env

_FIRST_KL_COEF = 0.2
_MAX_STALE_WEIGHT = 2.0


def build_env(config: PPOConfig, *, num_envs: int, device: torch.device, seed: int | None = None) -> EnvBase:
    """The environment of ``--env``."""
    name, kwargs = (
        getattr(config.env, "__name__", config.env),
        json.loads(cast(str, config.env_kwargs or "{}")),
    )
    source, flatten = _env_source(config.env), config.network == "mlp"
    try:
        env = make_env(source, num_envs=num_envs, device=device, seed=seed, kwargs=kwargs, flatten=flatten)
    except ModuleNotFoundError:
        raise
    except ValueError as error:
        raise RunError(first_line(error)) from error
    except Exception as error:  # whatever the user's function raises, or an argument that it lacks
        raise RunError(f"cannot make {name}: {type(error).__name__}: {first_line(error)}") from error
    if config.recipe == "mappo" and not has_agents(env):
        raise RunError(f"{name} has a single agent. Train it with ppo, or use --env vmas:SCENARIO.")
    return env


def _env_source(name: str | Callable[..., Any]) -> str | Callable[..., Any]:
    """The function that ``--env`` names, if it does. Gymnasium's own ``module:id`` looks the same."""
    if not isinstance(name, str) or ":" not in name or name.startswith("vmas:"):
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


def build_actors(
    config: PPOConfig, env: EnvBase, make: Callable[..., ProbabilisticActor] = make_actor
) -> dict[Group, ProbabilisticActor]:
    """An actor for each group of agents, from `make` and the options."""
    network = config.network
    if isinstance(network, str) and network not in NETWORKS:
        network = import_function(network, "--network")
    options: dict[str, Any] = {name: getattr(config, name) for name in ("hidden", "tanh", "bf16", "memory")}
    try:
        return {group: make(env, network=network, group=group, **options) for group in groups_of(env)}
    except Exception as error:  # also whatever the user's network raises
        raise RunError(f"cannot build the network: {type(error).__name__}: {first_line(error)}") from error


def build_policy(
    config: PPOConfig, env: EnvBase, actor: ProbabilisticActor, *others: ProbabilisticActor
) -> Acting:
    """What acts with the weights of each group's actor, behind the observation normalisers."""
    body = body_of(actor)
    if config.memory is not None and (body is None or body.memory is None):
        raise RunError("--memory needs an actor with memory. Build it with parts.build_actors.")
    members = [
        Policy(
            each, normalizer_for(env, key_in(group, "observation")) if config.normalize_observations else None
        )
        for group, each in zip(groups_of(env), (actor, *others), strict=True)
    ]
    return Team(members) if others else members[0]


def build_kl(config: PPOConfig) -> KL | None:
    """The KL penalty: off, fixed, or adaptive."""
    if config.kl_target is not None:
        return KL(
            config.kl_coef or _FIRST_KL_COEF, estimator=config.kl_estimator, adapt=Band(config.kl_target)
        )
    return KL(config.kl_coef, estimator=config.kl_estimator) if config.kl_coef else None


def build_loss(
    config: PPOConfig, actor: ProbabilisticActor, critic: TensorDictModuleBase, kl: KL | None, layout: Steps
) -> Objective:
    """The preset that the recipe is named after."""
    loss = (mappo if config.recipe == "mappo" else ppo)(
        actor,
        critic,
        clip=config.clip,
        value_coef=config.value_coef,
        value_clip=config.value_clip,
        entropy_coef=config.entropy_coef,
        kl=kl,
        layout=layout,
    )
    if config.normalize_values:
        cast(ValueTerm, loss.terms["critic"]).value_norm = ValueNorm()
    if config.collector != "sync":
        # The clip stays centred on the present policy, and a weight makes up for the older one that acted.
        cast(PolicyTerm, loss.terms["objective"]).correction = Correction(max_weight=_MAX_STALE_WEIGHT)
    return loss


def build_advantage(config: PPOConfig, loss: Objective, run: Run) -> nn.Module:
    """What writes a rollout's values, advantages and value targets, for the critic of `loss`."""
    term, layout = cast(ValueTerm, loss.terms["critic"]), cast(Steps, loss.layout)
    stages: list[nn.Module] = [] if config.memory is None else [RecurrentValues(term.critic)]
    options: dict[str, Any] = {"gamma": config.gamma, "value_norm": term.value_norm, "layout": layout}
    stages.append(GAE(None if stages else term.critic, lmbda=config.gae_lambda, **options))
    if term.value_norm is not None:
        stages.append(LearnValueNorm(term.value_norm, layout, run.process_group))
    return nn.Sequential(*stages)


def build_normalize(config: PPOConfig, env: EnvBase, policy: Acting, run: Run) -> nn.Module:
    """What normalises a rollout, with the observation statistics that `policy` acts on."""
    sees_state = config.normalize_observations and config.recipe == "mappo" and has_state(env)
    state, each = normalizer_for(env, "state") if sees_state else None, []
    for group, member in zip(groups_of(env), getattr(policy, "members", [policy]), strict=True):
        shape = env.full_reward_spec[reward_key(env, group)].shape
        rewards = RewardScaler(shape, gamma=config.gamma).to(env.device) if config.normalize_rewards else None
        each.append(
            NormalizeRollout(env, member.normalizer, rewards, run.process_group, group=group, state=state)
        )
        state = None  # the groups share it, so it is normalised once
    return each[0] if len(each) == 1 else nn.Sequential(*each)
