"""Registers an `Objective` and an advantage module with verl."""

import copy
import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from objectives._utils.checks import check_choice, check_type
from objectives._utils.extras import require
from objectives._utils.numerics import sides
from objectives.advantages import GDPO, FlagUniformGroups, GroupAdvantage
from objectives.batch.layout import Tokens
from objectives.compat import _adapters as adapters
from objectives.functional.surrogates import DPPO, GMPO, SAPO, Clip
from objectives.loss.objective import Objective
from objectives.loss.report import kinds_of
from objectives.terms import PolicyTerm, Term

__all__ = ["register"]

_REDUCTIONS = {
    "token-mean": "mean",
    "token-sum": "mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "sequence_sum",
}
_NOT_FOR_THE_LOSS: dict[Any, str] = {
    "ref_log_prob": "It adds the KL itself: set use_kl_loss and kl_loss_coef.",
    "entropy": "It adds the bonus itself: set entropy_coeff.",
    "generation_log_prob": "Set its rollout_correction, whose weights the objective applies.",
    "value_target": "It trains its critic itself.",
    ("next", "reward"): "Use the advantage in its place.",
}
_NOT_FOR_THE_ADVANTAGE: dict[Any, str] = {
    "old_log_prob": "It subtracts the KL from the reward itself: set use_kl_in_reward.",
    "state_value": "Only its own adv_estimator=gae gets the values.",
}


def register(
    name: str, objective: Objective | None = None, advantage: TensorDictModuleBase | None = None
) -> None:
    """Register a loss, an advantage module or both with verl.

    Call it in a module that `VERL_USE_EXTERNAL_MODULES` names, so that every worker does.

    Args:
        name: What to choose in verl's config, as `policy_loss.loss_mode` or as `algorithm.adv_estimator`.
        objective: A loss without an actor, such as `dapo(None)`. verl's `loss_agg_mode` reduces it.
        advantage: A module such as `GroupAdvantage()`.

    Examples:
        >>> from objectives import GroupAdvantage, dapo
        >>> def plug_in():
        ...     register("ours", objective=dapo(None), advantage=GroupAdvantage())
    """
    check_type("name", name, str, 'a string such as "ours"')
    if objective is None and advantage is None:
        raise ValueError("There is nothing to register. Give objective=, advantage= or both.")
    if objective is not None:
        adapters.check_objective(objective, "verl", Tokens)
        adapters.check_no_filters(objective, "verl")
        adapters.check_not_adaptive(objective, "verl")
        adapters.check_not_read(objective, "verl", _NOT_FOR_THE_LOSS)
    registry = require("verl.trainer.ppo.core_algos", "verl")
    if advantage is not None:
        check_type("advantage", advantage, TensorDictModuleBase, "a module such as GroupAdvantage()")
        adapters.check_not_read(advantage, "verl", _NOT_FOR_THE_ADVANTAGE)
        if any(isinstance(part, FlagUniformGroups) for part in advantage.modules()):
            raise ValueError("verl takes no flags from an advantage module. Use its filter_groups instead.")
        registry.register_adv_est(name)(functools.partial(_advantages, advantage))
    if objective is not None:
        registry.register_policy_loss(name)(functools.partial(_loss, objective))


def _loss(
    objective: Objective,
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    layout, mask = objective.layout, response_mask.bool()
    entries = {"log_prob": log_prob, "old_log_prob": old_log_prob, "advantage": advantages}
    batch = TensorDict(entries | {"token_mask": mask}, len(mask))
    if rollout_is_weights is not None:
        layout, batch["rollout_is_weights"] = (
            layout.with_keys(weight="rollout_is_weights"),
            rollout_is_weights,
        )
    scale = _scale(objective, loss_agg_mode, getattr(config, "global_batch_info", {}), mask)
    row_means = loss_agg_mode == "seq-mean-token-mean"
    out = adapters.summed(_with_clips(objective, config), layout, batch, row_means=row_means)
    metrics = [name for name in kinds_of(out) if name != "total" and not name.startswith("loss_")]
    return out["total"] * scale, {f"actor/{name}": out[name].item() for name in metrics}


def _scale(objective: Objective, mode: str, whole: dict[str, Any], mask: Tensor) -> float:
    """What verl multiplies a micro-batch's sum by. `whole` describes the batch of all ranks."""
    check_choice("loss_agg_mode", mode, _REDUCTIONS)
    is_normed, length = mode.endswith("-norm"), objective.length
    if objective.reduction not in ("mean", _REDUCTIONS[mode]) or (length and not is_normed):
        fitting = next(each for each, ours in _REDUCTIONS.items() if ours == objective.reduction)
        raise ValueError(
            f'loss_agg_mode={mode}, but the objective has reduction="{objective.reduction}" and {length=}. '
            f"Set loss_agg_mode={fitting}{'-norm' if length else ''}, which verl also uses for its KL."
        )
    ranks, factor = whole.get("dp_size", 1), whole.get("loss_scale_factor")
    key, own = ("batch_num_tokens", mask) if mode == "token-mean" else ("global_batch_size", mask.any(1))
    count = 1 if mode == "token-sum" else whole.get(key)
    if count is None and ranks > 1:
        raise ValueError(f"config.global_batch_info needs {key}, since dp_size is {ranks}.")
    adapters.check_kept("loss_scale_factor", factor, [length] if length else [])
    divisor = (factor or length or mask.shape[1]) if is_normed else 1
    return ranks / (max(float(own.sum() if count is None else count), 1) * divisor)


def _with_clips(objective: Objective, config: Any) -> list[Term]:
    """The terms, with a `clip_ratio_c` that the user has changed. Other settings must agree."""
    surrogates = [term.surrogate for term in adapters.terms_of(objective, PolicyTerm)]

    def found(kind: type, option: str) -> list[Any]:
        return [getattr(each, option) for each in surrogates if isinstance(each, kind)]

    for name, default in (("tau_pos", 1.0), ("tau_neg", 1.05)):
        adapters.check_kept(name, getattr(config, name, None), found(SAPO, name), default=default)
    for side, name in enumerate(("clip_ratio_low", "clip_ratio_high")):
        name = "clip_ratio" if getattr(config, name, None) is None else name
        bounds = adapters.clip_bounds(objective, side)
        bounds += [sides(each)[side] for each in found(DPPO, "delta") + found(GMPO, "log_eps")]
        adapters.check_kept(name, getattr(config, name, None), bounds, default=0.2)
    dual: float = getattr(config, "clip_ratio_c", 3.0)
    adapters.check_kept("clip_ratio_c", dual, found(DPPO, "max_weight"), default=3.0)
    terms = list(objective.terms.values())
    for index, term in enumerate(terms if dual != 3.0 else ()):
        if isinstance(term, PolicyTerm) and isinstance(term.surrogate, Clip):
            clip = term.surrogate
            if clip.dual is None and math.isfinite(dual):
                terms[index] = changed = copy.copy(term)
                changed.surrogate = clip = dataclasses.replace(clip, dual=dual)
            adapters.check_kept("clip_ratio_c", dual, [clip.dual])
    return terms


def _advantages(
    module: TensorDictModuleBase,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    config: Any = None,
    index: np.ndarray | None = None,
    reward_baselines: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    grouped = [part for part in module.modules() if isinstance(part, GroupAdvantage | GDPO)]
    discounts = [part.gamma for part in module.modules() if hasattr(part, "gamma")]
    adapters.check_kept("gamma", getattr(config, "gamma", None), discounts, default=1.0)
    divides = getattr(config, "norm_adv_by_std_in_grpo", True)
    if not divides and any(part.scale in ("group", "batch") for part in grouped):
        raise ValueError("norm_adv_by_std_in_grpo=False would be lost. Give the advantage module scale=None.")

    mask, rewards = response_mask.bool(), token_level_rewards
    # A row's sum counts even if verl has masked all its tokens. It loses nothing when the rewards come last.
    is_outcome = grouped or not rewards[mask.flip(1).cumsum(1).flip(1) > mask].any()
    # Nothing is called padding, so a reward on a tool's last token goes to the last chosen token before it.
    batch = TensorDict({"token_mask": mask, "attention_mask": torch.ones_like(mask)}, len(mask))
    batch["next", "reward"] = rewards.sum(1) if is_outcome else rewards
    if index is not None:
        batch["group_id"] = torch.as_tensor(np.unique(index, return_inverse=True)[1], device=mask.device)
    if reward_baselines is not None:
        batch["reward_baseline"] = reward_baselines
    batch = module(batch)
    advantages = torch.where(mask, batch["advantage"].reshape(len(mask), -1), 0)
    return advantages, batch.get("value_target", advantages)
