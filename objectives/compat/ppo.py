"""TorchRL's PPO losses with an `Objective` inside.

They inherit the constructor, buffers, keys and value estimator, and replace only `forward`.
"""

import contextlib
import inspect
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, dispatch
from torch import nn
from torchrl import objectives as rl

from objectives._utils.keys import Key, join, path
from objectives.advantages.whiten import whiten
from objectives.batch.layout import Agents, Steps
from objectives.batch.view import BatchView
from objectives.compat import terms
from objectives.functional.surrogates import Clip
from objectives.loss.objective import Objective
from objectives.terms import Term

# option: the values of it that are supported
_LIMITED: dict[str, tuple[Any, ...]] = {
    "reduction": (None, "mean"),
    "separate_losses": (False,),
    "delay_actor": (False,),
    "max_importance_ratio": (None,),
}


class _Wrapped(rl.PPOLoss):
    """What the two losses share."""

    _left_out: tuple[str, ...] = ()

    def __init__(self, actor_network: Any = None, critic_network: Any = None, **options: Any) -> None:
        parents: list[Any] = [kind for kind in type(self).__mro__ if kind.__module__ == rl.PPOLoss.__module__]
        known = {name for kind in parents for name in inspect.signature(kind.__init__).parameters}
        for name, value in options.items():
            if name not in known - {"self", "kwargs"}:
                raise TypeError(f"{type(self).__name__} has no option {name!r}. Check its spelling.")
            if name in _LIMITED and value not in _LIMITED[name]:
                raise ValueError(
                    f"{name}={value!r} is not supported, only {_LIMITED[name][-1]!r}. "
                    "Leave it out, or keep TorchRL's own loss."
                )
        super().__init__(actor_network, critic_network, **options)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, keys = tensordict.copy(), self.tensor_keys
        computed = batch.get(keys.advantage, None) is None
        if computed and self.critic_network is not None:
            self.value_estimator(
                batch,
                params=self._cached_critic_network_params_detached,
                target_params=self.target_critic_network_params,
            )
        objective = self.as_objective(batch)
        self._normalise(BatchView(batch, objective.layout), computed)
        with self._weights_of("actor_network"), self._weights_of("critic_network"):
            return self._outputs(objective(batch))

    def _weights_of(self, name: str) -> contextlib.AbstractContextManager:
        """A functional loss keeps the parameters apart from the network."""
        weights = getattr(self, f"{name}_params")
        if weights is None:
            return contextlib.nullcontext()
        return weights.to_module(getattr(self, name), preserve_module_state=False)

    def _policy_terms(self) -> list[Term]:
        raise NotImplementedError

    def as_objective(self, batch: TensorDictBase) -> Objective:
        """The loss with its settings as they are now."""
        keys, group = self.tensor_keys, _agent_group(batch, self.tensor_keys.action)
        masks = [key for key in self._loss_mask_keys() if batch.get(key, None) is not None]
        named = {"advantage": keys.advantage, "value_target": keys.value_target, "state_value": keys.value}
        named |= {"old_log_prob": keys.sample_log_prob, "mask": masks or None, "weight": None}
        layout = (Steps(**named) if group is None else Agents(group, **named)).with_keys(action=keys.action)
        return Objective(
            self.actor_network, terms=[*self._policy_terms(), *self._other_terms()], layout=layout
        )

    def _other_terms(self) -> list[Term]:
        found: list[Term] = []
        if self.entropy_bonus:
            per_head = {_head(key): coef for key, coef in (self._entropy_coeff_map or {}).items()}
            found.append(terms.Entropy(per_head or self.entropy_coeff, self.samples_mc_entropy))
        if self._has_critic:
            clip = self.clip_value if self.clip_value else None
            found.append(
                terms.Value(
                    self.critic_network, coef=self.critic_coeff, loss=self.loss_critic_type, clip=clip
                )
            )
        return found

    def _normalise(self, view: BatchView, computed: bool) -> None:
        key, valid = self.tensor_keys.advantage, view.decisions()
        if valid.mask is None or not self.normalize_advantage:
            advantage = self._maybe_normalize_advantage(view.tensor(key), view.batch, update_norm=computed)
        else:  # TorchRL would count the padding
            apart = [dim % (len(view.shape) + 1) for dim in self.normalize_advantage_exclude_dims]
            dims = tuple(dim for dim in range(len(view.shape)) if dim not in apart)
            advantage = whiten(view.number(key), valid, dims, None)
        view.batch.set(view.find(key), advantage)

    def _outputs(self, out: TensorDictBase) -> TensorDictBase:
        left_out = {"total", "num_valid", *self._left_out}
        if not self.log_explained_variance:
            left_out.add("explained_variance")
        composite = _is_composite(self.actor_network)
        kept = {key: value for key, value in out.items() if key not in left_out}
        shown = {
            tuple(key.split("/")): kept[key]
            for key in kept
            if composite or not key.startswith(terms.HEAD_ENTROPY)
        }
        return TensorDict(shown, batch_size=())


class ClipPPOLoss(_Wrapped, rl.ClipPPOLoss):
    """`torchrl.objectives.ClipPPOLoss`, with its arguments, defaults, `state_dict` and output keys.

    Masks hold for the metrics and the normalisation too, every output is a scalar, and an option that is
    misspelt or not supported is refused.
    """

    def _policy_terms(self) -> list[Term]:
        eps = (self.clip_epsilon_low, self.clip_epsilon_high) if self._asymmetric_clip else self.clip_epsilon
        return [terms.Policy(Clip(eps))]


class KLPENPPOLoss(_Wrapped, rl.KLPENPPOLoss):
    """`torchrl.objectives.KLPENPPOLoss`, likewise. As there, each call adapts `beta`."""

    _left_out = ("clip_fraction", "ESS", "max_ratio", "mean_ratio", "kl_coef", "loss_kl")

    def _policy_terms(self) -> list[Term]:
        return [terms.Policy(Clip(None)), terms.Penalty(self.beta, self.actor_network, self.samples_mc_kl)]

    def _outputs(self, out: TensorDictBase) -> TensorDictBase:
        kl, penalty = out["kl"], out["loss_kl"]
        factor = self.increment if kl > self.dtarg * 1.5 else self.decrement if kl < self.dtarg / 1.5 else 1
        self.beta.mul_(factor)
        # TorchRL changes beta under autograd's feet: the value has the old one, the gradient the new.
        penalty = penalty.detach() + factor * (penalty - penalty.detach())
        return super()._outputs(out.set("loss_objective", out["loss_objective"] + penalty))


def _agent_group(batch: TensorDictBase, actions: Key | list[Key]) -> Key | None:
    """The sub-TensorDict around the action, if it has a dimension of agents."""
    names = path(actions[0] if isinstance(actions, list) else actions)
    for depth in range(1, len(names)):
        group = batch.get(names[:depth], None)
        if group is not None and group.ndim > batch.ndim:
            return join(names[:depth])
    return None


def _head(entropy_key: Key) -> Key:
    *parents, last = path(entropy_key)
    return join(tuple(parents), last.removesuffix("_entropy"))


def _is_composite(actor: nn.Module) -> bool:
    kinds = [getattr(module, "distribution_class", None) for module in actor.modules()]
    return CompositeDistribution in kinds or len(getattr(actor, "dist_sample_keys", ())) > 1
