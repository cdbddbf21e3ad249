"""Build an actor's distribution as the object that the methods of TorchRL's losses pass around."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributions as D
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl.modules.distributions import LLMMaskedCategorical, TanhNormal

from objectives._utils.internals import uncompiled
from objectives._utils.keys import Key, join, missing, overlap
from objectives._utils.numerics import add_up, constant
from objectives.compat.torchrl.masks import Masks, sum_to_shape
from objectives.scoring.actor_parts import stages_of
from objectives.scoring.heads import Head, head_of
from objectives.scoring.modules import PLAIN_MODULES, chained, random_layer_fault
from objectives.scoring.old_policy import check_is_old
from objectives.scoring.stored_actions import THE_ACTION, fit_action

Prepare = Callable[[Tensor], Tensor]
NO_PARAMETERS = "The parameters of the distribution were not found. Keep those that the collector stored."


def live_distribution(actor: nn.Module, batch: TensorDictBase, actions: list[Key], masks: Masks) -> Any:
    """Run the actor on `batch` in place, and return its distribution.

    Unlike `actor.get_dist`, this shows later heads the stored actions instead of drawing new ones.
    """
    found, stages = [], _stages(actor)
    composite = len(stages) > 1 and getattr(actor, "return_composite", False)
    for stage in stages:
        drawn = (getattr(stage, "dist_sample_keys", None) or actions) if _draws(stage) else []
        if drawn and (stage is stages[-1] or composite or any(overlap(a, b) for a in drawn for b in actions)):
            known = isinstance(stage, ProbabilisticTensorDictModule)  # any other runs its networks itself
            dist = _build_distribution(stage, batch, masks.guard) if known else stage.get_dist(batch)
            found.append((drawn[0], dist))
            if stage is not stages[-1]:
                _clamp_masked_actions(heads_of(dist, drawn[0]), batch, masks)
        elif (out := stage(batch)) is not batch:
            batch.update(out)
    if len(found) < 2 and not composite:
        return found[0][1] if found else None
    heads = {key: head for action, dist in found for key, head in heads_of(dist, action).items()}
    return CompositeDistribution.from_distributions(batch, heads)


def stored_distribution(actor: nn.Module, batch: TensorDictBase, masks: Masks) -> Any:
    """Rebuild the distribution that the collector drew from. Padding gets parameters of 1, not 0."""
    last = [stage for stage in _stages(actor) if _draws(stage)][-1]
    if not isinstance(last, ProbabilisticTensorDictModule):
        return last.build_dist_from_params(batch)
    old = _build_distribution(last, batch, lambda entry: masks.guard(masks.fill(entry.detach(), True)))
    for key, head in heads_of(old, last.dist_sample_keys[0]).items():
        if key in batch:
            check_is_old(key, log_prob_of(head, batch, key, masks))
    return old


def heads_of(dist: Any, action: Key) -> Mapping[Key, Any]:
    return dist.dists if isinstance(dist, CompositeDistribution) else {action: dist}


def log_prob_of(dist: Any, batch: TensorDictBase, key: Key, masks: Masks) -> Tensor:
    """Return the log-prob of the action that is stored under `key`."""
    action = read(batch, key, THE_ACTION)
    if isinstance(action, Tensor):
        stand_in: Tensor | bool = False
        action = constant(action) if action.is_floating_point() else action
        if _has_reliable_shape(dist) and (shape := Head(dist).action_shape)[: batch.ndim] == batch.shape:
            action = fit_action(key, action, shape)
            stand_in = head_of(dist).any_action(action) if masks.found else False
        action = masks.fill(action, stand_in)
    # At a bound, the live and the old policy must undo the tanh in the same way.
    return (head_of(dist) if isinstance(dist, TanhNormal) else dist).log_prob(action)


def read(batch: TensorDictBase, key: Key, advice: str, side: str = "left") -> Any:
    """Return an entry of the batch. Rows of unequal lengths are padded as TorchRL pads them."""
    try:
        entry = batch.get(key, None)
    except RuntimeError:  # padding at once would fail on a lazy stack of scalars
        entry = batch.get(key, as_padded_tensor=True, padding_side=side, padding_value=0)
    if entry is None:
        raise missing([key], batch, advice)
    return entry


def joint(heads: list[Tensor]) -> Tensor:
    """Add up the heads, each summed over the dimensions that not all of them share."""
    shape = heads[0].shape
    while any(head.shape[: len(shape)] != shape for head in heads):
        shape = shape[:-1]
    return add_up([sum_to_shape("A head", head, shape) for head in heads])


def check_is_repeatable(actor: nn.Module) -> None:
    """Refuse an actor with a layer such as dropout, under which the ratio is noise."""
    stages = _stages(actor)
    if any(vars(stage).get("safe") for stage in stages):
        stages_of(actor)  # refuses a normal action that is clipped after it was scored
    end = max([0] + [index for index, stage in enumerate(stages) if _draws(stage)])
    if (fault := random_layer_fault(actor, stages[: end + 1])) is not None:
        raise fault


def _stages(actor: Any) -> list[Any]:
    """List the modules that the actor runs in turn, so that each probabilistic one stands alone."""
    bare, usual = uncompiled(actor), ProbabilisticTensorDictSequential.get_dist
    plain = isinstance(bare, TensorDictSequential) and getattr(type(bare), "get_dist", usual) is usual
    stages = (
        [x for part in chained(bare) for x in _stages(part)] if plain and not bare.partial_tolerant else []
    )
    return stages if any(_draws(stage) for stage in stages) else [actor]


def _draws(stage: Any) -> bool:
    return type(stage) not in PLAIN_MODULES and hasattr(stage, "get_dist")  # a failing hasattr is slow


def _has_reliable_shape(dist: Any) -> bool:
    """Trust only torch's and TorchRL's classes, since a user's may not declare its event shape."""
    theirs = isinstance(dist, D.Distribution) and type(dist).__module__.startswith(("torch.", "torchrl."))
    return theirs and not isinstance(dist, LLMMaskedCategorical)


def _build_distribution(stage: ProbabilisticTensorDictModule, batch: TensorDictBase, prepare: Prepare) -> Any:
    changed, absent = {}, []
    for key in stage.in_keys:
        entry = batch.get(key, None)
        absent += [key] if entry is None else []
        for name, leaf in entry.items(True, True) if isinstance(entry, TensorDictBase) else [((), entry)]:
            if isinstance(leaf, Tensor) and (prepared := prepare(leaf)) is not leaf:
                changed[join(key, name)] = prepared
    try:
        return stage.get_dist(batch.copy().update(changed) if changed else batch)
    except Exception as error:
        if absent:  # not refused at once, since a parameter may be optional
            raise missing(absent[:1], batch, NO_PARAMETERS) from error
        raise


def _clamp_masked_actions(heads: Mapping[Key, Any], batch: TensorDictBase, masks: Masks) -> None:
    """Bring masked categorical actions into range, since a later network may embed them."""
    for key, head in heads.items():
        action = read(batch, key, THE_ACTION)
        if masks.found and isinstance(head, D.Categorical):
            batch.set(key, masks.fill(action, action.clamp(0, head.param_shape[-1] - 1)))
