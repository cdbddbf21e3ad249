"""TorchRL's PPO losses by their own names. They inherit its constructors, keys and value estimators."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributions as D
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor
from torchrl import objectives as rl

from objectives._utils.keys import Key, show, with_suffix
from objectives._utils.numerics import add_up, clamp_log_ratio
from objectives.advantages.whiten import whiten
from objectives.batch.metrics import EffectiveSampleSize
from objectives.compat.torchrl import actors, batches, entropy, weights
from objectives.compat.torchrl.base import ActorCriticLoss
from objectives.compat.torchrl.entropy import action_key
from objectives.compat.torchrl.masks import Masks, sum_to_shape
from objectives.functional.kl import KL
from objectives.functional.surrogates import Clip, check_eps
from objectives.scoring.modules import keys_out
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, Term


class PPOLoss(ActorCriticLoss, rl.PPOLoss):
    """Replaces `torchrl.objectives.PPOLoss`. The policy's loss is -ratio · advantage, with no clip.

    A call reads the action, its stored log-prob, `advantage` and `value_target`. It computes the last two
    if they are missing. It returns `loss_objective`, `loss_entropy` and `loss_critic`, which you add up,
    and the metrics `kl_approx`, `entropy` and `explained_variance`.

    Examples:
        >>> from objectives.compat import PPOLoss
        >>> from objectives.networks import make_actor, make_critic
        >>> from objectives_envs import Golf
        >>> env = Golf(4)
        >>> actor = make_actor(env)
        >>> out = PPOLoss(actor, make_critic(env))(env.rollout(5, actor).detach())
        >>> (out["loss_objective"] + out["loss_entropy"] + out["loss_critic"]).backward()
    """

    _entropy_coeff_map: dict[Key, float] | None

    def __init__(self, actor_network: Any = None, critic_network: Any = None, **options: Any) -> None:
        super().__init__(actor_network, critic_network, **options)
        if isinstance(options.get("clip_epsilon"), tuple | list):
            check_eps(options["clip_epsilon"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "entropy_coeff" and isinstance(value, Mapping):
            self._entropy_coeff_map, value = {key: float(coef) for key, coef in value.items()}, 0.0
        elif name == "entropy_coeff" and isinstance(value, int | float):
            self._entropy_coeff_map = None
        super().__setattr__(name, value)

    def _actor_outputs(self, step: batches.Step) -> dict[str, Any]:
        log_weight, dist, kl_approx, correction = self._log_weight(step.batch, adv_shape=step.shape)
        step = step._replace(advantage=batches.aligned(self.tensor_keys, step.advantage, log_weight))
        out = self._policy_outputs(step, log_weight, correction, dist)
        out["kl_approx"] = step.masks.mean(kl_approx)
        if self.entropy_bonus:
            found = self._get_entropy(dist, adv_shape=step.shape)
            if isinstance(found, Tensor):
                out["entropy"] = step.masks.mean(found)
            else:
                means = {key: step.masks.mean(x) for key, x in found.items(True, True)}
                out |= {"composite_entropy": _in_order(means, ()), "entropy": add_up(list(means.values()))}
            out["loss_entropy"] = self._weighted_loss_entropy(found)
        return out

    def _policy_outputs(self, step: batches.Step, log_weight: Tensor, correction: Any, dist: Any) -> dict:
        return {"loss_objective": -_ratio(log_weight, correction) * step.advantage}

    def _actor_terms(self) -> list[Term]:
        bonus = [EntropyTerm(self._head_coefficients() or self.entropy_coeff)] if self.entropy_bonus else []
        return [*self._policy_terms(), *bonus]

    def _policy_terms(self) -> list[Term]:
        return [PolicyTerm(Clip(None))]

    def _set_in_keys(self) -> None:
        if hasattr(self.actor_network, "in_keys"):
            super()._set_in_keys()
        else:  # a plain module does not say what it reads
            self._in_keys: list[Key] = []

    def _trains_critic(self) -> bool:
        """Decide at each call, so that a coefficient that is raised from 0 takes effect."""
        return self.critic_network is not None and (self._has_critic or bool(self.critic_coeff))

    def _standardize_advantage(self, advantage: Tensor, tensordict: TensorDictBase) -> Tensor:
        masks, apart = self._masks(tensordict), self.normalize_advantage_exclude_dims
        dims = tuple(dim for dim in range(advantage.ndim) if not {dim, dim - advantage.ndim} & set(apart))
        if set(masks.found) <= {"shifted_valid"} or not dims:  # TorchRL handles this mask itself
            return super()._standardize_advantage(advantage, tensordict)
        return whiten(advantage, masks.selection(advantage), dims, None)

    def _get_cur_log_prob(self, tensordict: TensorDictBase, params: Any = None) -> tuple[Any, Any, bool]:
        actor, masks = self.actor_network, self._masks(tensordict)
        actions = batches.keys_of(self.tensor_keys.action)
        with weights.swapped_in(self.actor_network_params if params is None else params, actor):
            dist = actors.live_distribution(actor, tensordict, actions, masks)
        if dist is None and "log_prob" in keys_out(actor):
            return tensordict.get("log_prob"), None, False
        if dist is None:
            return super()._get_cur_log_prob(tensordict, params)  # raises TorchRL's own error
        heads = batches.live_log_probs(actor, dist, tensordict, actions, masks)
        if not isinstance(dist, CompositeDistribution):
            return heads[actions[0]], dist, False
        named = {with_suffix(key, "_log_prob"): log_prob for key, log_prob in heads.items()}
        return TensorDict(named, tensordict.shape), dist, True

    def _log_weight(self, tensordict: TensorDictBase, adv_shape: torch.Size) -> tuple[Any, ...]:
        actor, masks, stored = self.actor_network, self._masks(tensordict), tensordict.copy()
        actors.check_is_repeatable(actor)
        live, dist, is_composite = self._get_cur_log_prob(tensordict)
        old = batches.old_log_prob(stored, self.tensor_keys, live, adv_shape)
        is_plain = isinstance(dist, D.Distribution) and not is_composite
        # A probabilistic actor has one action, though a Normal without Independent scores each feature.
        per_feature = is_plain and not dist.event_shape and old.numel() > adv_shape.numel()
        if per_feature and hasattr(actor, "dist_sample_keys"):
            old = sum_to_shape("log_prob", old, adv_shape)
        old = batches.at_stored_actions(old, actor, dist, stored, self.tensor_keys)
        for mask in masks.found.values():  # raises for a mask with more dimensions than the log-probs
            rl.LossModule._expand_loss_mask(mask, old)
        if is_plain and live.ndim > old.ndim:
            dist = D.Independent(dist, live.ndim - old.ndim)
        proximal, correction = masks.column("log_prob", old, old.shape), None
        if self.delay_actor:
            with torch.no_grad():  # on a copy, or a value head would read the delayed actor's features
                delayed = self._get_cur_log_prob(stored, params=self.target_actor_network_params)[0]
            behaviour, proximal = proximal, masks.column("log_prob", delayed, old.shape)
            correction = clamp_log_ratio(proximal - behaviour)
        log_weight = clamp_log_ratio(masks.column("log_prob", live, old.shape) - proximal)
        if self.max_importance_ratio is not None:
            room = torch.as_tensor(self.max_importance_ratio).log() - log_weight.detach()
            correction = room.clamp_max(0 if correction is None else correction)
        return log_weight, dist, -log_weight, correction

    def _get_entropy(self, dist: Any, adv_shape: torch.Size) -> Any:
        if dist is None:
            raise ValueError("An actor without get_dist has no entropy. Pass entropy_bonus=False.")
        if not isinstance(dist, CompositeDistribution):
            return entropy.of_head(dist, self.samples_mc_entropy).unsqueeze(-1)
        heads = entropy.by_head(dist.dists, self.samples_mc_entropy).items()
        columns = {key: sum_to_shape(key, x, adv_shape).unsqueeze(-1) for key, x in heads}
        return _in_order(columns, (*adv_shape, 1))

    def _weighted_loss_entropy(self, entropy: Any) -> Tensor:
        alone, coefficients = isinstance(entropy, Tensor), self._head_coefficients()
        heads = {self.tensor_keys.action: entropy} if alone else dict(entropy.items(True, True))
        if not coefficients:
            return -self.entropy_coeff * add_up(list(heads.values()))
        for key in heads:
            if action_key(key) not in coefficients:
                raise KeyError(f"Missing entropy coeff for head {show(key)}. Give each head one; 0 is off.")
        return add_up([-coefficients[action_key(key)] * x for key, x in heads.items()])

    def _head_coefficients(self) -> dict[Key, float]:
        return {action_key(key): coef for key, coef in (self._entropy_coeff_map or {}).items()}

    def _normalised(self, values: tuple[Any, ...], masks: Masks) -> tuple[Any, ...]:
        """Apply `value_norm` to the valid steps only, since it learns from every target that it sees."""
        target = values[0]
        rows = masks.combined(target) if masks.found and getattr(self, "value_norm", None) else None
        if rows is None:
            return self._critic_loss_inputs(*values)
        if not rows.any():
            return values
        kept = self._critic_loss_inputs(*(None if x is None else x[rows] for x in values))
        return tuple(None if x is None else x.new_zeros(target.shape).index_put((rows,), x) for x in kept)


class ClipPPOLoss(PPOLoss, rl.ClipPPOLoss):
    """Replaces `torchrl.objectives.ClipPPOLoss`, which is PPO with the clipped surrogate.

    With the ratio r and the advantage A, the policy's loss is -min(r·A, clip(r, 1 ± `clip_epsilon`)·A).
    A call reads and returns the same entries as `PPOLoss`. It also returns the metrics `clip_fraction`,
    `ESS`, `max_ratio` and `mean_ratio`.

    Examples:
        >>> from objectives.compat import ClipPPOLoss
        >>> from objectives.networks import make_actor
        >>> from objectives_envs import Golf
        >>> loss = ClipPPOLoss(make_actor(Golf(4)), None, clip_epsilon=0.2)
        >>> loss.clip_epsilon = 0.1  # as a schedule does
    """

    def _policy_terms(self) -> list[Term]:
        low, high = self._log_clip_range()
        return [PolicyTerm(Clip((-low.expm1(), high.expm1())))]

    def _policy_outputs(self, step: batches.Step, log_weight: Tensor, correction: Any, dist: Any) -> dict:
        held, masks = log_weight.clamp(*self._log_clip_range()), step.masks
        ratio, advantage = _ratio(log_weight, correction), step.advantage
        mean, variance = masks.moments(ratio)
        return {
            "loss_objective": -torch.minimum(ratio * advantage, _ratio(held, correction) * advantage),
            "clip_fraction": masks.mean((held != log_weight).to(ratio.dtype)),
            "ESS": EffectiveSampleSize.result([mean, variance, None]),
            "max_ratio": masks.fill(ratio.detach()).max(),
            "mean_ratio": mean,
        }

    def _log_clip_range(self) -> tuple[Tensor, Tensor]:
        low, high = self._clip_bounds
        return low.nan_to_num(-torch.inf), high  # an epsilon above 1 leaves no floor


class KLPENPPOLoss(PPOLoss, rl.KLPENPPOLoss):
    """Replaces `torchrl.objectives.KLPENPPOLoss`, which is PPO with an adaptive KL penalty.

    The policy's loss is `beta` · KL(old ‖ live) - ratio · advantage, and each call adapts `beta`. A call
    reads and returns the same entries as `PPOLoss`. It also reads the distribution parameters that the
    collector stored, and returns the metric `kl`.

    Examples:
        >>> from objectives.compat import KLPENPPOLoss
        >>> from objectives.networks import make_actor
        >>> from objectives_envs import Golf
        >>> loss = KLPENPPOLoss(make_actor(Golf(4)), None, beta=1.0, dtarg=0.01)
    """

    def _policy_terms(self) -> list[Term]:
        penalty = [] if self.delay_actor else [KLTerm(KL(self.beta, estimator="exact"), against="old")]
        return [*super()._policy_terms(), *penalty]

    def _policy_outputs(self, step: batches.Step, log_weight: Tensor, correction: Any, dist: Any) -> dict:
        old, shape = self._old_distribution(step), log_weight.shape[:-1]
        kl = step.masks.column("kl", entropy.divergence(old, dist, self.samples_mc_kl, shape), shape)
        loss, mean = self.beta * kl - _ratio(log_weight, correction) * step.advantage, step.masks.mean(kl)
        # As in TorchRL, beta changes in place, so the loss has the old beta and its gradient the new one.
        if mean > self.dtarg * 1.5:
            self.beta.data *= self.increment
        elif mean < self.dtarg / 1.5:
            self.beta.data *= self.decrement
        return {"loss_objective": loss, "kl": mean}

    def _old_distribution(self, step: batches.Step) -> Any:
        actor, actions = self.actor_network, batches.keys_of(self.tensor_keys.action)
        if not self.delay_actor:
            return actors.stored_distribution(actor, step.stored, step.masks)
        with torch.no_grad(), weights.swapped_in(self.target_actor_network_params, actor):
            return actors.live_distribution(actor, step.stored.copy(), actions, step.masks)


class MAPPOLoss(ClipPPOLoss, rl.MAPPOLoss):
    """Replaces `torchrl.objectives.MAPPOLoss`, which is `ClipPPOLoss` with a ratio for each agent.

    It normalises each agent's advantages separately, computes missing ones with `MultiAgentGAE`, and takes
    a `value_norm`. It leaves an agent out of the steps where `(group, "mask")` is false, unless you set
    `loss_mask_key`.

    Examples:
        >>> from torchrl.modules import PopArtValueNorm
        >>> from objectives.compat import MAPPOLoss
        >>> def make_loss(actor, critic):
        ...     loss = MAPPOLoss(actor, critic, value_norm=PopArtValueNorm())
        ...     loss.set_keys(value=("agents", "state_value"), reward=("agents", "reward"))
        ...     return loss
    """


class IPPOLoss(MAPPOLoss, rl.IPPOLoss):
    """Replaces `torchrl.objectives.IPPOLoss`: `MAPPOLoss` with a critic that sees only its own agent.

    Examples:
        >>> from objectives.compat import IPPOLoss, MAPPOLoss
        >>> issubclass(IPPOLoss, MAPPOLoss)  # so MAPPOLoss's example holds for it
        True
    """


def _ratio(log_weight: Tensor, correction: Tensor | None) -> Tensor:
    """`correction` is a constant that `delay_actor` or `max_importance_ratio` adds to the log-ratio."""
    return (log_weight if correction is None else log_weight + correction).exp()


def _in_order(heads: Mapping[Key, Tensor], shape: tuple[int, ...]) -> TensorDictBase:
    """A TensorDict's constructor would put the nested keys last."""
    ordered = TensorDict(batch_size=shape)
    for key, entry in heads.items():
        ordered.set(key, entry)
    return ordered
