"""Build an actor's distribution as the object that the methods of TorchRL's losses pass around."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributions as D
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl.modules.distributions import LLMMaskedCategorical, MaskedCategorical
from torchrl.modules.distributions.utils import has_analytic_entropy, has_analytic_kl, sample_and_log_prob

from objectives._utils.internals import allowed_indices, uncompiled
from objectives._utils.keys import Key, missing, overlap, show, with_suffix
from objectives._utils.numerics import add_up, constant, same_but_for_ones
from objectives.compat.masks import Masks
from objectives.scoring.heads import head_of
from objectives.scoring.modules import chained, random_layer_fault
from objectives.scoring.old_policy import check_is_old
from objectives.scoring.stored_actions import THE_ACTION, fit_action

Prepare = Callable[[Tensor], Tensor]
NO_PARAMETERS = "The parameters of the distribution were not found. Keep those that the collector stored."


def live_distribution(actor: nn.Module, batch: TensorDictBase, actions: list[Key], masks: Masks) -> Any:
    """Run the actor on `batch` in place, and return its distribution.

    Unlike `actor.get_dist`, this shows later heads the stored actions instead of drawing new ones.
    """
    found, stages = [], _stages(actor)
    for stage in stages:
        drawn = getattr(stage, "dist_sample_keys", None) or actions
        named = any(overlap(key, action) for key in drawn for action in actions)
        if hasattr(stage, "get_dist") and (named or stage is stages[-1] or _is_composite(actor)):
            known = isinstance(stage, ProbabilisticTensorDictModule)  # any other runs its networks itself
            found.append(
                (drawn[0], _build_distribution(stage, batch, masks.guard) if known else stage.get_dist(batch))
            )
            if stage is not stages[-1]:
                _clamp_masked_actions(heads_of(found[-1][1], drawn[0]), batch, masks)
        elif (out := stage(batch)) is not batch:
            batch.update(out)
    if len(found) < 2 and not _is_composite(actor):
        return found[0][1] if found else None
    heads = {key: head for action, dist in found for key, head in heads_of(dist, action).items()}
    return CompositeDistribution.from_distributions(batch, heads)


def stored_distribution(actor: nn.Module, batch: TensorDictBase, masks: Masks) -> Any:
    """Rebuild the distribution that the collector drew from. Padding gets parameters of 1, not 0."""
    last = [stage for stage in _stages(actor) if hasattr(stage, "get_dist")][-1]
    if not isinstance(last, ProbabilisticTensorDictModule):
        return last.build_dist_from_params(batch)
    old = _build_distribution(last, batch, lambda entry: masks.guard(masks.fill(entry.detach(), True)))
    for key, head in heads_of(old, last.dist_sample_keys[0]).items():
        if key in batch:
            check_is_old(key, log_prob_of(head, batch, key, masks))
    return old


def lacks_independent(actor: nn.Module, dist: Any) -> bool:
    """Tell whether a probabilistic actor's distribution gives a log-prob for each feature."""
    bare = hasattr(actor, "dist_sample_keys") and isinstance(dist, D.Distribution) and not dist.event_shape
    return bare and not isinstance(dist, CompositeDistribution)


def heads_of(dist: Any, action: Key) -> Mapping[Key, Any]:
    return dist.dists if isinstance(dist, CompositeDistribution) else {action: dist}


def log_prob_of(dist: Any, batch: TensorDictBase, key: Key, masks: Masks) -> Tensor:
    """Return the log-prob of the action that is stored under `key`."""
    action = read(batch, key, THE_ACTION)
    if isinstance(action, Tensor):
        stand_in: Tensor | bool = False
        action = constant(action) if action.is_floating_point() else action
        if _has_reliable_shape(dist) and (head := head_of(dist)).action_shape[: batch.ndim] == batch.shape:
            action = fit_action(key, action, head.action_shape)
            stand_in = head.any_action(action) if masks.found else False
        action = masks.fill(action, stand_in)
    return dist.log_prob(action)


def read(batch: TensorDictBase, key: Key, advice: str, side: str = "left") -> Any:
    """Return an entry of the batch. Rows of unequal lengths are padded as TorchRL pads them."""
    try:
        entry = batch.get(key, None)
    except RuntimeError:  # padding at once would fail on a lazy stack of scalars
        entry = batch.get(key, as_padded_tensor=True, padding_side=side, padding_value=0)
    if entry is None:
        raise missing([key], batch, advice)
    return entry


def sum_to_shape(name: Key, x: Any, shape: tuple[int, ...]) -> Tensor:
    """Sum over all heads, and over all dimensions that follow `shape`."""
    if isinstance(x, TensorDictBase):
        return add_up([sum_to_shape(key, leaf, shape) for key, leaf in x.items(True, True)])
    if x.shape[: len(shape)] != shape and not same_but_for_ones(shape, x.shape):
        raise ValueError(
            f"{show(name)} has shape {list(x.shape)}, which does not begin with {list(shape)}. "
            "Give the advantage and the log-probs the same leading dimensions."
        )
    return x.reshape(*shape, -1).sum(-1)


def ordered_tensordict(heads: Mapping[Key, Tensor], shape: tuple[int, ...] = ()) -> TensorDictBase:
    """Build a TensorDict in the order of `heads`. Its constructor would put nested keys last."""
    ordered = TensorDict(batch_size=shape)
    for key, entry in heads.items():
        ordered.set(key, entry)
    return ordered


def check_is_repeatable(actor: nn.Module) -> None:
    """Refuse an actor with a layer such as dropout, under which the ratio is noise."""
    stages = _stages(actor)
    end = max([0] + [index for index, stage in enumerate(stages) if hasattr(stage, "get_dist")])
    if (fault := random_layer_fault(actor, stages[: end + 1])) is not None:
        raise fault


def torchrl_has_entropy(dist: Any) -> bool:
    """Tell whether TorchRL gives this distribution an entropy with the right gradient."""
    base = dist.base_dist if isinstance(dist, D.Independent) else dist
    if isinstance(base, MaskedCategorical) and allowed_indices(base) is not None:
        return False  # padded indices make it NaN
    is_stub = getattr(type(base), "entropy", None) is D.ExponentialFamily.entropy  # as Poisson's, it raises
    return not is_stub and (has_analytic_entropy(dist) or dist.has_rsample)


def sampled_entropy(dist: Any, samples: int) -> Tensor:
    """Estimate the entropy by sampling, with TorchRL's value. Its gradient would be 0 on average.

    Ours has the exact gradient where there is one, and the score-function gradient elsewhere.
    """
    exact = head_of(dist).entropy()
    if isinstance(dist, MaskedCategorical) and allowed_indices(dist) is not None and exact is not None:
        return exact
    _, log_prob = sample_and_log_prob(dist, (samples,))
    fixed = log_prob.detach()
    slope = -(fixed * log_prob).mean(0) if exact is None else exact
    return slope - slope.detach() - fixed.mean(0)


def sampled_entropies(dist: CompositeDistribution, samples: int) -> TensorDictBase:
    """Do the same for each head, under TorchRL's keys."""
    heads = dist.dists.items()
    return ordered_tensordict(
        {with_suffix(key, "_log_prob"): sampled_entropy(x, samples) for key, x in heads}
    )


def divergence(old: Any, live: Any, samples: int, shape: tuple[int, ...]) -> Tensor:
    """Compute KL(old ‖ live). Without a closed form, draw the same samples as TorchRL would."""
    if isinstance(live, D.Independent) and (joined := len(live.event_shape) - len(old.event_shape)):
        old = D.Independent(old, joined)
    if has_analytic_kl(old, live):
        return sum_to_shape("kl", D.kl_divergence(old, live), shape)
    gaps = []
    for then, now in zip(heads_of(old, "").values(), heads_of(live, "").values(), strict=True):
        action, log_prob = sample_and_log_prob(then, (samples,))
        gaps.append(sum_to_shape("kl", (log_prob - now.log_prob(action)).mean(0), shape))
    return add_up(gaps)


def _stages(actor: Any) -> list[Any]:
    """List the modules that the actor runs in turn, so that each probabilistic one stands alone."""
    bare, usual = uncompiled(actor), ProbabilisticTensorDictSequential.get_dist
    plain = isinstance(bare, TensorDictSequential) and getattr(type(bare), "get_dist", usual) is usual
    if plain and not bare.partial_tolerant and any(hasattr(part, "get_dist") for part in bare.modules()):
        return [stage for child in chained(bare) for stage in _stages(child)]
    return [actor]


def _has_reliable_shape(dist: Any) -> bool:
    """Trust only torch's and TorchRL's classes, since a user's may not declare its event shape."""
    theirs = isinstance(dist, D.Distribution) and type(dist).__module__.startswith(("torch.", "torchrl."))
    return theirs and not isinstance(dist, LLMMaskedCategorical)


def _is_composite(actor: nn.Module) -> bool:
    return getattr(actor, "return_composite", False) and len(_stages(actor)) > 1


def _build_distribution(stage: ProbabilisticTensorDictModule, batch: TensorDictBase, prepare: Prepare) -> Any:
    entries, absent = batch.copy(), []
    for key in stage.in_keys:
        entry = batch.get(key, None)
        if isinstance(entry, Tensor | TensorDictBase):
            entries.set(key, prepare(entry) if isinstance(entry, Tensor) else entry.apply(prepare))
        elif entry is None:
            absent.append(key)
    try:
        return stage.get_dist(entries)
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
