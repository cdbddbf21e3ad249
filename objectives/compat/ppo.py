"""TorchRL's PPO losses by their own names. They inherit its constructors, keys and value estimators."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl import objectives as rl

from objectives._utils.checks import check_choice
from objectives.batch.layout import Agents, Steps
from objectives.batch.layout.base import DEFAULT
from objectives.batch.metrics import EffectiveSampleSize, Max
from objectives.compat import actors, batches, weights
from objectives.compat.base import BaseLoss
from objectives.functional.kl import KL
from objectives.functional.surrogates import Clip, check_eps
from objectives.loss.objective import Objective
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, Term, ValueTerm

_REMOVED = {"critic_coef", "entropy_coef"}  # TorchRL refuses these itself, with their new names


class PPOLoss(BaseLoss):
    """Replaces `torchrl.objectives.PPOLoss`. The policy's loss is -ratio · advantage, with no clip.

    This is also the base of the other four losses. All five have TorchRL's arguments, defaults, methods,
    `state_dict` and output keys. Unlike in TorchRL, masks also apply to the metrics and the normalisation,
    every metric is a scalar, and a misspelt option is refused.

    A call reads the action, its stored log-prob, `advantage` and `value_target`. It computes the last two
    if they are missing. It returns `loss_objective`, `loss_entropy` and `loss_critic`, which you add up,
    and the metrics `kl_approx`, `entropy` and `explained_variance`.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.modules import SafeProbabilisticModule
        >>> from objectives.compat import PPOLoss
        >>> actor = SafeProbabilisticModule(
        ...     ["logits"], ["action"], distribution_class=torch.distributions.Categorical
        ... )
        >>> batch = TensorDict(
        ...     logits=torch.tensor([[0.75, 0.25]]).log(),
        ...     action=torch.tensor([0]),
        ...     action_log_prob=torch.tensor([0.5]).log(),
        ...     advantage=torch.ones(1, 1),
        ...     batch_size=[1],
        ... )
        >>> PPOLoss(actor, None)(batch)["loss_objective"]
        tensor(-1.5000)
    """

    def __init__(self, actor_network: Any = None, critic_network: Any = None, **options: Any) -> None:
        parents: list[Any] = [kind for kind in type(self).__mro__ if kind.__module__.startswith("torchrl.")]
        known = {name for kind in parents for name in inspect.signature(kind.__init__).parameters}
        for name in options.keys() - (known - {"self", "args", "kwargs"}) - _REMOVED:
            raise TypeError(f"{type(self).__name__} has no option {name!r}. Check its spelling.")
        check_choice("reduction", options.get("reduction") or "mean", ("mean", "sum", "none"))
        if isinstance(options.get("clip_epsilon"), tuple | list):
            check_eps(options["clip_epsilon"])
        super().__init__(actor_network, critic_network, **options)
        self._refresh_parameters()

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the current parameters, including those of a module that you have replaced."""
        if "_known_parts" in vars(self):
            self._refresh_parameters()
        return super().named_parameters(prefix, recurse)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """Return the state of the current networks, and the coefficients."""
        self._refresh_parameters()
        return super().state_dict(*args, **options)

    def load_state_dict(self, state_dict: Any, *args: Any, **options: Any) -> Any:
        """Load a state into the current networks."""
        self._refresh_parameters()
        return super().load_state_dict(state_dict, *args, **options)

    def as_objective(self, batch: TensorDictBase) -> Objective:
        """Build an `Objective` with the same networks, keys and settings. `audit` examines that."""
        keys, group = self.tensor_keys, batches.group_of(batch, self.tensor_keys)
        mask = DEFAULT if self.loss_mask_key == "auto" else list(self._masks(batch).found) or None
        named = {"advantage": keys.advantage, "value_target": keys.value_target, "state_value": keys.value}
        named |= {"old_log_prob": keys.sample_log_prob, "mask": mask, "weight": None}
        layout = Steps(**named) if group is None else Agents(group, **named)
        ends = {name: getattr(keys, name) for name in ("reward", "done", "terminated")}
        ends = {name: key for name, key in ends.items() if not isinstance(key, list)}
        terms = self._policy_terms()
        if self.entropy_bonus:
            terms.append(EntropyTerm(self._entropy_coefficients()))
        if self._trains_critic():
            options = {"loss": self.loss_critic_type, "clip": self.clip_value or None}
            terms.append(ValueTerm(self.critic_network, coef=self.critic_coeff, **options))
        return Objective(self.actor_network, terms=terms, layout=layout.with_keys(action=keys.action, **ends))

    def _policy_terms(self) -> list[Term]:
        return [PolicyTerm(Clip(None))]

    def _policy_outputs(self, step: batches.PolicyStep) -> dict[str, Any]:
        return {"loss_objective": -(step.log_weight + step.correction).exp() * step.advantage}


class ClipPPOLoss(PPOLoss, rl.ClipPPOLoss):
    """Replaces `torchrl.objectives.ClipPPOLoss`, which is PPO with the clipped surrogate.

    With the ratio r and the advantage A, the policy's loss is -min(r·A, clip(r, 1 ± `clip_epsilon`)·A).
    A call reads and returns the same entries as `PPOLoss`. It also returns the metrics `clip_fraction`,
    `ESS`, `max_ratio` and `mean_ratio`.

    Examples:
        >>> from objectives.compat import ClipPPOLoss
        >>> from objectives.networks import make_actor, make_critic
        >>> from objectives_envs import Golf
        >>> env = Golf(4)
        >>> actor = make_actor(env)
        >>> loss = ClipPPOLoss(actor, make_critic(env), clip_epsilon=0.2)
        >>> loss.clip_epsilon = 0.1  # as a schedule does
        >>> out = loss(env.rollout(5, actor).detach())
        >>> (out["loss_objective"] + out["loss_entropy"] + out["loss_critic"]).backward()
        >>> out["clip_fraction"]
        tensor(0.)
    """

    def _policy_terms(self) -> list[Term]:
        low, high = self._log_clip_range()
        return [PolicyTerm(Clip((-low.expm1(), high.expm1())))]

    def _policy_outputs(self, step: batches.PolicyStep) -> dict[str, Any]:
        held = step.log_weight.clamp(*self._log_clip_range())
        ratio, masks = (step.log_weight + step.correction).exp(), step.masks
        gain = torch.minimum(ratio * step.advantage, (held + step.correction).exp() * step.advantage)
        return {
            "loss_objective": -gain,
            "clip_fraction": masks.mean((held != step.log_weight).to(ratio.dtype)),
            "ESS": masks.measure(EffectiveSampleSize(ratio)),
            "max_ratio": masks.measure(Max(ratio)),
            "mean_ratio": masks.mean(ratio),
        }


class KLPENPPOLoss(PPOLoss, rl.KLPENPPOLoss):
    """Replaces `torchrl.objectives.KLPENPPOLoss`, which is PPO with an adaptive KL penalty.

    The policy's loss is `beta` · KL(old ‖ live) - ratio · advantage, and each call adapts `beta`. A call
    reads and returns the same entries as `PPOLoss`. It also reads the distribution parameters that the
    collector stored, and returns the metric `kl`.

    Examples:
        >>> from objectives.compat import KLPENPPOLoss
        >>> from objectives.networks import make_actor, make_critic
        >>> from objectives_envs import Golf
        >>> env = Golf(4)
        >>> actor = make_actor(env)
        >>> loss = KLPENPPOLoss(actor, make_critic(env), beta=1.0, dtarg=0.01)
        >>> out = loss(env.rollout(5, actor).detach())
        >>> loss.beta  # halved, since the actor has not moved
        tensor(0.5000)
    """

    def _policy_terms(self) -> list[Term]:
        penalty = [] if self.delay_actor else [KLTerm(KL(self.beta, estimator="exact"), against="old")]
        return [*super()._policy_terms(), *penalty]

    def _policy_outputs(self, step: batches.PolicyStep) -> dict[str, Any]:
        old, shape = self._old_distribution(step), step.log_weight.shape[:-1]
        kl = step.masks.fill(actors.divergence(old, step.dist, self.samples_mc_kl, shape).unsqueeze(-1))
        loss, mean = super()._policy_outputs(step)["loss_objective"] + self.beta * kl, step.masks.mean(kl)
        # As in TorchRL, beta changes in place, so the loss has the old beta and its gradient the new one.
        if mean > self.dtarg * 1.5:
            self.beta.data *= self.increment
        elif mean < self.dtarg / 1.5:
            self.beta.data *= self.decrement
        return {"loss_objective": loss, "kl": mean}

    def _old_distribution(self, step: batches.PolicyStep) -> Any:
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
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import PopArtValueNorm, ProbabilisticActor
        >>> from objectives.compat import MAPPOLoss
        >>> def head(key, size):
        ...     return TensorDictModule(torch.nn.Linear(4, size), [("agents", "seen")], [("agents", key)])
        >>> actor = ProbabilisticActor(
        ...     head("logits", 2),
        ...     [("agents", "logits")],
        ...     [("agents", "action")],
        ...     distribution_class=torch.distributions.Categorical,
        ...     return_log_prob=True,
        ... )
        >>> loss = MAPPOLoss(actor, head("state_value", 1), value_norm=PopArtValueNorm())
        >>> loss.set_keys(value=("agents", "state_value"))
        >>> agents = TensorDict(seen=torch.randn(8, 3, 4), batch_size=[8, 3])
        >>> after = {"agents": agents.clone(), "reward": torch.ones(8, 1), "done": torch.zeros(8, 1).bool()}
        >>> batch = actor(TensorDict(agents=agents, next=after, batch_size=[8])).detach()
        >>> loss(batch)["mean_ratio"]
        tensor(1.)
    """


class IPPOLoss(MAPPOLoss, rl.IPPOLoss):
    """Replaces `torchrl.objectives.IPPOLoss`: `MAPPOLoss` with a critic that sees only its own agent.

    Examples:
        >>> from objectives.compat import IPPOLoss, MAPPOLoss
        >>> issubclass(IPPOLoss, MAPPOLoss)  # so MAPPOLoss's example holds for it
        True
    """
