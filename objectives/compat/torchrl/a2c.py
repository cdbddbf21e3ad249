"""TorchRL's A2C loss by its own name. It inherits the constructor, keys and value estimators."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl import objectives as rl

from objectives._utils.keys import Key, join
from objectives.compat.torchrl import actors, batches, entropy, weights
from objectives.compat.torchrl.base import ActorCriticLoss
from objectives.functional.surrogates import Reinforce
from objectives.terms import EntropyTerm, PolicyTerm, Term


class A2CLoss(ActorCriticLoss, rl.A2CLoss):
    """Replaces `torchrl.objectives.A2CLoss`. The policy's loss is -log-prob · advantage.

    A call reads the action, `advantage` and `value_target`, and computes the last two if they are missing.
    It returns `loss_objective`, `loss_entropy` and `loss_critic`, which you add up, and the metric `entropy`.

    Examples:
        >>> from objectives.compat import A2CLoss
        >>> from objectives.networks import make_actor, make_critic
        >>> from objectives_envs import Golf
        >>> env = Golf(4)
        >>> actor = make_actor(env)
        >>> sorted(A2CLoss(actor, make_critic(env))(env.rollout(5, actor).detach()).keys())
        ['entropy', 'loss_critic', 'loss_entropy', 'loss_objective']
    """

    algorithm = "A2C"
    entropy_bonus: Any

    @property
    def in_keys(self) -> list[Key]:
        """The keys that a call reads. TorchRL's list fails on an actor with several actions."""
        keys, seen = self.tensor_keys, self.actor_network.in_keys
        later = [join("next", key) for key in (*seen, keys.reward, keys.done, keys.terminated)]
        return list(
            dict.fromkeys([*batches.keys_of(keys.action), *seen, *later, *self.critic_network.in_keys])
        )

    def get_entropy_bonus(self, dist: Any) -> Tensor:
        """Return the entropy at each step, summed over heads."""
        heads = actors.heads_of(dist, "").values()
        return actors.joint([entropy.of_head(head, self.samples_mc_entropy) for head in heads]).unsqueeze(-1)

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Any, ...]:
        """Return the critic's loss at each step, and `value_clip_fraction`."""
        return super().loss_critic(tensordict.copy())[:2]

    def __setattr__(self, name: str, value: Any) -> None:
        # TorchRL stores the first coefficient as this switch, so a bonus that starts at 0 would stay off.
        if name == "entropy_coeff" and self.entropy_bonus is not False:
            self.entropy_bonus = True
        super().__setattr__(name, value)

    def _log_probs(self, tensordict: TensorDictBase) -> tuple[Tensor, Any]:
        actor, batch, masks = self.actor_network, tensordict.copy(), self._masks(tensordict)
        actions = batches.keys_of(self.tensor_keys.action)
        with weights.swapped_in(self.actor_network_params if self.functional else None, actor):
            dist = actors.live_distribution(actor, batch, actions, masks)
        log_probs = batches.live_log_probs(actor, dist, batch, actions, masks)
        return actors.joint(list(log_probs.values())).unsqueeze(-1), dist

    def _maybe_normalize_advantage(self, advantage: Tensor, batch: Any, *, update_norm: bool) -> Tensor:
        if self.advantage_norm is None:
            return advantage
        return self._scale_advantage(advantage, batch, update=update_norm)

    def _actor_outputs(self, step: batches.Step) -> dict[str, Any]:
        log_prob, dist = self._log_probs(step.batch)
        log_prob = step.masks.column("log_prob", log_prob, step.shape)
        out = {"loss_objective": -log_prob * batches.aligned(self.tensor_keys, step.advantage, log_prob)}
        if self.entropy_bonus:
            bonus = step.masks.column("entropy", self.get_entropy_bonus(dist), step.shape)
            out |= {"entropy": step.masks.mean(bonus), "loss_entropy": -self.entropy_coeff * bonus}
        return out

    def _actor_terms(self) -> list[Term]:
        return [PolicyTerm(Reinforce()), *([EntropyTerm(self.entropy_coeff)] if self.entropy_bonus else [])]
