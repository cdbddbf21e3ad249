"""From the options to the objects that they describe."""

from typing import cast

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from objectives import KL, Band, Correction, Objective, PolicyTerm, Steps, mappo, ppo
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.networks import has_agents
from objectives.recipes.ppo.normalize import Normalizer, NormalizeRollout, RewardScaler
from objectives.recipes.ppo.policy import Policy
from objectives.recipes.run import Run, RunError
from objectives_envs import make_env

_FIRST_KL_COEF = 0.2
_MAX_STALE_WEIGHT = 2.0


def build_env(config: PPOConfig, *, num_envs: int, device: torch.device, seed: int | None = None) -> EnvBase:
    """The environment of ``--env``."""
    try:
        env = make_env(config.env, num_envs=num_envs, device=device, seed=seed)
    except ValueError as error:
        raise RunError(str(error)) from error
    if config.recipe == "mappo" and not has_agents(env):
        raise RunError(f"{config.env} has a single agent. Train it with ppo, or use --env vmas:SCENARIO.")
    return env


def build_policy(config: PPOConfig, env: EnvBase, actor: ProbabilisticActor) -> Policy:
    """What acts with `actor`'s weights, behind the observation normaliser."""
    features = env.observation_spec[actor.in_keys[0]].shape[-1]
    return Policy(actor, Normalizer(features).to(env.device) if config.normalize_observations else None)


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
    if config.collector != "sync":
        # The clip stays centred on the present policy, and a weight makes up for the older one that acted.
        cast(PolicyTerm, loss.terms["objective"]).correction = Correction(max_weight=_MAX_STALE_WEIGHT)
    return loss


def build_normalize(config: PPOConfig, env: EnvBase, policy: Policy, run: Run) -> NormalizeRollout:
    """What normalises a rollout, with the observation statistics that `policy` acts on."""
    shape = env.full_reward_spec[env.reward_key].shape
    rewards = RewardScaler(shape, gamma=config.gamma).to(env.device) if config.normalize_rewards else None
    return NormalizeRollout(env, policy.normalizer, rewards, run.process_group)
