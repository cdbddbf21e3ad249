"""The `forward` of the drop-in losses, and the methods of TorchRL's PPO losses that we override.

Each method keeps TorchRL's signature and is called where TorchRL calls it, so a user's override still runs.
No other file touches a private name of those losses. `tests/compat/test_internals.py` fails if one changes.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributions as D
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, dispatch, set_composite_lp_aggregate
from torch import Tensor
from torchrl.objectives import PPOLoss, distance_loss
from torchrl.objectives.ppo import _broadcast_advantage_to_log_weight, _check_advantage_broadcast

from objectives._utils.keys import Key, as_key, join, path, with_suffix
from objectives._utils.numerics import clamp_log_ratio, widen, within
from objectives._utils.settings import check_name, is_built_in
from objectives.advantages.whiten import whiten
from objectives.batch.metrics import ExplainedVariance
from objectives.compat import actors, batches, weights
from objectives.compat.masks import Masks, fit_mask
from objectives.scoring.modules import keys_out

_SET_BY_TORCHRL = ("value_type", "gamma")  # in make_value_estimator


class BaseLoss(PPOLoss):
    """All that the drop-in losses share. A subclass defines the policy's loss in `_policy_outputs`."""

    _entropy_coeff_map: dict[Key, float] | None

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._refresh_parameters()
        batch = batches.working_copy(tensordict, self.tensor_keys, self.loss_mask_key == "auto")
        masks = self._masks(batch)
        masks.make_finite(batch)
        stored = batch.copy()  # V-trace runs the actor, which writes over the old distribution
        advantage = self._advantage(batch)
        batches.mark_sequences([self.actor_network, self.critic_network], batch, stored, masks)
        shape = batches.for_each_agent(advantage, batch, self.tensor_keys).shape[:-1]
        old_value = batch.get(self.tensor_keys.value, None)
        log_weight, dist, kl_approx, log_is_weight = self._log_weight(batch, adv_shape=shape)
        advantage = _broadcast_advantage_to_log_weight(masks.fill(advantage), log_weight)
        _check_advantage_broadcast(advantage, log_weight)
        batches.check_aligned(self.tensor_keys.advantage, advantage, log_weight)
        correction = 0 if log_is_weight is None else log_is_weight
        out = self._policy_outputs(batches.PolicyStep(stored, masks, advantage, log_weight, correction, dist))
        out["kl_approx"] = masks.mean(kl_approx)
        if self.entropy_bonus:
            out |= self._entropy_outputs(self._get_entropy(dist, adv_shape=shape), masks, shape)
        if self._trains_critic():
            if self.clip_value and isinstance(old_value, Tensor):  # the actor may have written over it
                batch.set(self.tensor_keys.value, old_value)
            names = ("loss_critic", "value_clip_fraction", "explained_variance")
            out |= {name: x for name, x in zip(names, self.loss_critic(batch), strict=True) if x is not None}
        reduced = TensorDict(out).named_apply(
            lambda name, x: self._reduce_loss(x, batch).squeeze(-1) if name.startswith("loss_") else x
        )
        held = [f"{kind}{name}_params" for kind in ("", "target_") for name in weights.NETWORKS]
        self._clear_weakrefs(batch, reduced, *held)
        return reduced

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Any, ...]:
        """Return the critic's loss at each step, then `value_clip_fraction` and `explained_variance`."""
        batch, masks = tensordict.detach() if self.separate_losses else tensordict, self._masks(tensordict)
        with weights.critic_weights(self):
            values = batches.critic_values(self.critic_network, batch, self.tensor_keys, self.clip_value)
        inputs = self._normalised(*values, masks)
        if isinstance(inputs[0], Tensor):
            return self._value_outputs(masks, *inputs)
        heads = {
            key: self._value_outputs(masks, *(None if x is None else x[key] for x in inputs))
            for key in inputs[0].keys(True, True)
        }
        columns = [dict(zip(heads, column, strict=True)) for column in zip(*heads.values(), strict=True)]
        return tuple(None if any(x is None for x in each.values()) else TensorDict(each) for each in columns)

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_known_parts" in self.__dict__
        if built and name in weights.NETWORKS:
            weights.replace_in_estimator(self._value_estimator, getattr(self, name), value)
            if self.functional:
                self.__dict__[name] = value
                return self._refresh_parameters()
        if built and name == "entropy_coeff" and isinstance(value, Mapping):
            self._entropy_coeff_map, value = {key: float(coef) for key, coef in value.items()}, 0.0
        elif built and name == "entropy_coeff" and isinstance(value, int | float):
            self._entropy_coeff_map = None
        if built and is_built_in(self) and name not in _SET_BY_TORCHRL:
            check_name(self, name)
        return super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._refresh_parameters()
        state = super().__getstate__()
        return {
            key: value
            for key, value in state.items()
            if not key.startswith("_cache") and key != "_known_parts"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh_parameters()

    def _refresh_parameters(self) -> None:
        if "_known_parts" not in self.__dict__:  # torch 2.11 cannot trace setdefault here
            self._known_parts: dict[str, list] = {}
        if weights.refresh_parameters(self, self._known_parts):
            self._erase_cache()

    def _set_in_keys(self) -> None:
        if hasattr(self.actor_network, "in_keys"):
            super()._set_in_keys()
        else:  # a plain module does not say what it reads
            self._in_keys: list[Key] = []

    def _policy_outputs(self, step: batches.PolicyStep) -> dict[str, Any]:
        raise NotImplementedError

    def _log_clip_range(self) -> tuple[Tensor, Tensor]:
        low, high = self._clip_bounds
        return low.masked_fill(low.isnan(), -torch.inf), high  # an epsilon above 1 leaves no floor

    def _entropy_coefficients(self) -> Any:
        """Return the entropy coefficient, or a dictionary of them by action key."""
        return {
            _action_key(key): coef for key, coef in (self._entropy_coeff_map or {}).items()
        } or self.entropy_coeff

    def _trains_critic(self) -> bool:
        """Decide at each call, so that a coefficient that is raised from 0 takes effect."""
        return self.critic_network is not None and (self._has_critic or bool(self.critic_coeff))

    def _masks(self, batch: TensorDictBase) -> Masks:
        return Masks(batch, self._loss_mask_keys())

    def _loss_mask_keys(self) -> tuple[Key, ...]:
        return (*super()._loss_mask_keys(), batches.PRESENT)

    @staticmethod
    def _expand_loss_mask(mask: Tensor, loss: Tensor) -> Tensor:
        return PPOLoss._expand_loss_mask(fit_mask(mask, loss), loss)

    def _advantage(self, batch: TensorDictBase) -> Tensor:
        keys = self.tensor_keys
        computed = keys.advantage not in batch
        if computed and self.critic_network is None:
            raise batches.no_advantage(batch, keys)
        if computed:
            params = self._cached_critic_network_params_detached
            self.value_estimator(batch, params=params, target_params=self.target_critic_network_params)
        advantage = actors.read(batch, keys.advantage, "The value estimator must write it.", side="right")
        advantage = batches.as_column(advantage, batch, keys)
        return self._maybe_normalize_advantage(widen(advantage), batch, update_norm=computed)

    def _standardize_advantage(self, advantage: Tensor, tensordict: TensorDictBase) -> Tensor:
        masks, apart = self._masks(tensordict), self.normalize_advantage_exclude_dims
        dims = tuple(dim for dim in range(advantage.ndim) if not {dim, dim - advantage.ndim} & set(apart))
        if set(masks.found) <= {"shifted_valid"} or not dims:  # TorchRL handles this mask itself
            return super()._standardize_advantage(advantage, tensordict)
        return whiten(advantage, masks.selection(advantage), dims, None)

    def _scale_advantage(self, advantage: Tensor, tensordict: TensorDictBase, *, update: bool) -> Tensor:
        key = self.tensor_keys.value_target
        target = tensordict.get(key, None) if update else None
        if target is not None and (rows := self._masks(tensordict).combined(target)) is not None:
            tensordict, update = TensorDict({key: target[rows]}), bool(rows.any())
        return super()._scale_advantage(advantage, tensordict, update=update)

    def _get_cur_log_prob(self, tensordict: TensorDictBase, params: Any = None) -> tuple[Any, Any, bool]:
        actor, masks = self.actor_network, self._masks(tensordict)
        actions = batches.keys_of(self.tensor_keys.action)
        with weights.swapped_in(self.actor_network_params if params is None else params, actor):
            dist = actors.live_distribution(actor, tensordict, actions, masks)
        if dist is None and "log_prob" in keys_out(actor):
            return tensordict.get("log_prob"), None, False
        if dist is None:
            return super()._get_cur_log_prob(tensordict, params)  # raises TorchRL's own error
        if not isinstance(dist, CompositeDistribution):
            return actors.log_prob_of(dist, tensordict, actions[0], masks), dist, False
        places = batches.stored_action_keys(actor, list(dist.dists), actions, tensordict)
        log_probs = {
            with_suffix(key, "_log_prob"): actors.log_prob_of(head, tensordict, places[key], masks)
            for key, head in dist.dists.items()
        }
        return TensorDict(log_probs, tensordict.shape), dist, True

    def _log_weight(self, tensordict: TensorDictBase, adv_shape: torch.Size) -> tuple[Any, ...]:
        masks, stored = self._masks(tensordict), tensordict.copy()
        actors.check_is_repeatable(self.actor_network)
        live, dist, _ = self._get_cur_log_prob(tensordict)
        old = batches.old_log_prob(stored, self.tensor_keys, live, adv_shape)
        if actors.lacks_independent(self.actor_network, dist) and old.numel() > adv_shape.numel():
            old = actors.sum_to_shape("log_prob", old, adv_shape)
        old = batches.at_stored_actions(old, self.actor_network, dist, stored, self.tensor_keys)
        for mask in masks.found.values():  # raises for a mask with more dimensions than the log-probs
            PPOLoss._expand_loss_mask(mask, old)
        if isinstance(live, Tensor) and live.ndim > old.ndim and isinstance(dist, D.Distribution):
            dist = D.Independent(dist, live.ndim - old.ndim)

        def column(log_prob: Any) -> Tensor:
            return masks.fill(widen(actors.sum_to_shape("log_prob", log_prob, old.shape)).unsqueeze(-1))

        behaviour = proximal = column(old)
        if self.delay_actor:
            with torch.no_grad():  # on a copy, or a value head would read the delayed actor's features
                proximal = column(self._get_cur_log_prob(stored, params=self.target_actor_network_params)[0])
        log_weight = clamp_log_ratio(column(live) - proximal)
        correction = clamp_log_ratio(proximal - behaviour) if self.delay_actor else None
        if self.max_importance_ratio is not None:
            room = torch.as_tensor(self.max_importance_ratio).log() - log_weight.detach()
            correction = room.clamp_max(0 if correction is None else correction)
        return log_weight, dist, -log_weight, correction

    def _get_entropy(self, dist: Any, adv_shape: torch.Size) -> Any:
        if dist is None:
            raise ValueError("An actor without get_dist has no entropy. Pass entropy_bonus=False.")
        if not isinstance(dist, CompositeDistribution):
            if actors.torchrl_has_entropy(dist):
                return super()._get_entropy(dist, adv_shape)
            return actors.sampled_entropy(dist, self.samples_mc_entropy).unsqueeze(-1)
        if all(map(actors.torchrl_has_entropy, dist.dists.values())):
            with set_composite_lp_aggregate(False):  # the aggregate would sum the agents
                heads = super()._get_entropy(dist, adv_shape)
        else:
            heads = actors.sampled_entropies(dist, self.samples_mc_entropy)
        sums = {key: actors.sum_to_shape(key, entropy, adv_shape) for key, entropy in heads.items(True, True)}
        return actors.ordered_tensordict(sums, adv_shape).unsqueeze(-1)

    def _weighted_loss_entropy(self, entropy: Any) -> Tensor:
        if self._entropy_coeff_map is not None:  # TorchRL has two names for a head; accept both
            names = {_action_key(key): key for key in self._entropy_coeff_map}
            alone = isinstance(entropy, Tensor)
            heads = [(self.tensor_keys.action, entropy)] if alone else entropy.items(True, True)
            entropy = TensorDict({names.get(_action_key(key), key): each for key, each in heads})
        return super()._weighted_loss_entropy(entropy)

    def _entropy_outputs(self, entropy: Any, masks: Masks, shape: torch.Size) -> dict[str, Any]:
        out = {"loss_entropy": self._weighted_loss_entropy(entropy)}
        if isinstance(entropy, Tensor):
            return {"entropy": masks.mean(entropy), **out}
        heads = {key: masks.mean(actors.sum_to_shape(key, x, shape)) for key, x in entropy.items(True, True)}
        return {"composite_entropy": actors.ordered_tensordict(heads), "entropy": sum(heads.values()), **out}

    def _normalised(self, target: Any, value: Any, old: Any, masks: Masks) -> tuple[Any, ...]:
        """Apply `value_norm` to the valid steps only, since it learns from every target that it sees."""
        rows = masks.combined(target) if getattr(self, "value_norm", None) is not None else None
        if rows is None:
            return self._critic_loss_inputs(target, value, old)
        if not rows.any():
            return target, value, old
        kept = self._critic_loss_inputs(*(None if x is None else x[rows] for x in (target, value, old)))
        return tuple(None if x is None else x.new_zeros(target.shape).index_put((rows,), x) for x in kept)

    def _value_outputs(self, masks: Masks, target: Any, value: Any, old: Any) -> tuple[Any, ...]:
        target, value = masks.fill(target), masks.fill(value)
        loss, clipped, explained = distance_loss(target, value, self.loss_critic_type), None, None
        if self.clip_value:
            old = masks.fill(old)
            held = old + within(value - old, self.clip_value)
            loss = torch.maximum(loss, distance_loss(target, held, self.loss_critic_type))
            clipped = masks.mean(((value - old).abs() > self.clip_value).to(value.dtype))
        if self.log_explained_variance:
            explained = masks.measure(ExplainedVariance(value - target, target=target))
        return self.critic_coeff * loss if self._trains_critic() else loss, clipped, explained


def _action_key(key: Key) -> Key:
    *parents, last = path(as_key("A head of entropy_coeff", key))
    return join(tuple(parents), last.removesuffix("_entropy").removesuffix("_log_prob"))
