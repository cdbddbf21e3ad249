"""From the options to the KL, the loss and the advantages."""

import functools

from torch import nn

import objectives
from objectives import (
    KL,
    Band,
    Correction,
    GroupAdvantage,
    LogProbError,
    Objective,
    OverlongPenalty,
    ReinforcePlusPlus,
    TeacherAdvantage,
    Tokens,
)
from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.run import Run

LAYOUT = Tokens(mask=("next", "rewarded"))
"""An answer that got no reward is absent from everything, also from its group's baseline."""


def layout_of(config: GRPOConfig) -> Tokens:
    """A teacher judges every answer, so there the rewards, which may be absent, are kept out of sight."""
    return LAYOUT if config.teacher is None else Tokens(reward="no_reward")


def build_kl(config: GRPOConfig) -> KL | None:
    """One object, whether the penalty goes into the loss or into the reward."""
    if not config.kl_coef:
        return None
    return KL(
        config.kl_coef,
        estimator=config.kl_estimator,
        input_clamp=config.kl_input_clamp,
        output_clamp=config.kl_output_clamp,
        adapt=None if config.kl_target is None else Band(config.kl_target),
    )


def build_loss(config: GRPOConfig, actor: nn.Module, kl: KL | None) -> Objective:
    """The same parts in every mode: where sampler and trainer agree, the guards change nothing."""
    preset = getattr(objectives, config.objective if config.teacher is None else "distill")
    if config.objective == "dr_grpo":
        preset = functools.partial(preset, length=config.answer_tokens)
    return preset(
        actor,
        kl=kl if config.kl_in == "loss" else None,
        correction=Correction(max_weight=config.max_correction),
        filters=[LogProbError(config.error_threshold)],
        layout=layout_of(config),
    )


def build_advantage(config: GRPOConfig, kl: KL | None, run: Run) -> nn.Module:
    if config.teacher is not None:
        return TeacherAdvantage(layout=layout_of(config))
    advantage = _from_rewards(config, kl, run)
    if config.overlong_buffer is None:
        return advantage
    return nn.Sequential(
        OverlongPenalty(config.answer_tokens, config.overlong_buffer, layout=LAYOUT), advantage
    )


def _from_rewards(config: GRPOConfig, kl: KL | None, run: Run) -> nn.Module:
    if config.kl_in == "reward":  # the penalty differs from token to token, so the advantage must too
        return ReinforcePlusPlus(baseline="mean", kl=kl, layout=LAYOUT, process_group=run.process_group)
    # A group never spans ranks here, so it needs no process group.
    return GroupAdvantage(scale=None if config.objective == "dr_grpo" else "group", layout=LAYOUT)
