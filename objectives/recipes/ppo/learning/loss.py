"""Builds the loss from the options."""

from typing import Any, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.modules import ProbabilisticActor

from objectives import (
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
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.run import Run, RunError
from objectives.recipes.run.compiler import can_compile
from objectives.recipes.run.ranks import replicate
from objectives.scoring.modules import random_layer

_ENTROPY_COEF, _SELF_PLAY_ENTROPY_COEF = 0.002, 0.15
_FIRST_KL_COEF = 0.2
_MAX_STALE_WEIGHT = 2.0


def build_kl(config: PPOConfig) -> KL | None:
    """Build the fixed or adaptive KL penalty. Returns None if the options ask for none."""
    if config.kl_target is not None:
        return KL(
            config.kl_coef or _FIRST_KL_COEF, estimator=config.kl_estimator, adapt=Band(config.kl_target)
        )
    return KL(config.kl_coef, estimator=config.kl_estimator) if config.kl_coef else None


def build_loss(
    config: PPOConfig,
    actor: ProbabilisticActor,
    critic: TensorDictModuleBase,
    kl: KL | None,
    layout: Steps,
    env: Any = None,
) -> Objective:
    """Build the `ppo` or `mappo` preset. With workers, it also corrects for the age of their policy.

    Args:
        env: If it is a turn-based game, the entropy bonus has another default.
    """
    if (layer := random_layer([actor])) is not None:
        raise RunError(
            f"the network's {type(layer).__name__} gives the same step another log-prob at each call, which "
            "spoils PPO's ratio. Use LayerNorm, or override the network's train() to keep it in eval mode."
        )
    loss = (mappo if config.recipe == "mappo" else ppo)(
        actor,
        critic,
        clip=config.clip,
        value_coef=config.value_coef,
        value_clip=config.value_clip,
        entropy_coef=_entropy_coef(config, env),
        kl=kl,
        layout=layout,
    )
    if config.normalize_values:
        cast(ValueTerm, loss.terms["critic"]).value_norm = ValueNorm()
    if config.collector != "sync":
        # The clip stays centred on the present policy, and a weight makes up for the older one that acted.
        cast(PolicyTerm, loss.terms["objective"]).correction = Correction(max_weight=_MAX_STALE_WEIGHT)
    return loss


def _entropy_coef(config: PPOConfig, env: Any) -> float:
    """Without a large bonus, self-play soon repeats a few games. But one would inflate a deviation."""
    if config.entropy_coef is not None:
        return config.entropy_coef
    if env is not None and env.takes_turns:
        actions = env.full_action_spec.values(True, True)
        if not any(spec.dtype.is_floating_point for spec in actions):
            return _SELF_PLAY_ENTROPY_COEF
    return 0.0 if config.recipe == "mappo" else _ENTROPY_COEF


def build_forward(config: PPOConfig, loss: Objective, run: Run) -> Any:
    """Wrap `loss` for a step that is not traced: in DDP if there are several ranks, and for ``--compile``."""
    forward = replicate(loss, run.process_group)
    return torch.compile(forward, dynamic=False) if config.compile and can_compile(run.device) else forward
