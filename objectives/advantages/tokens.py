"""Advantages per token. Tokens that the policy did not choose are skipped, and cost no discount."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from objectives._utils.checks import Scalar, check_choice, check_number, check_type
from objectives._utils.distributed import Group
from objectives._utils.keys import Key
from objectives._utils.numerics import wide
from objectives.advantages.group import GroupAdvantage
from objectives.advantages.grouping import BASELINES, check_rewards, sample_rewards
from objectives.advantages.module import BatchModule
from objectives.advantages.whiten import whiten
from objectives.batch.advice import NO_OLD_LOG_PROB
from objectives.batch.layout import Tokens
from objectives.batch.rewards import credited
from objectives.batch.selection import Selection
from objectives.batch.value_units import record_units
from objectives.batch.view import BatchView
from objectives.functional.kl import KL
from objectives.functional.scan import discounted_sum, shift_left
from objectives.functional.value_norm import ValueNorm, check_value_norm, in_reward_units
from objectives.scoring.modules import check_module, keys_in
from objectives.scoring.workspace import Workspace


@dataclass(frozen=True)
class LengthAdaptive:
    """λ = 1 - 1 / max(alpha · length, 1), so that long answers keep their credit (Yue et al., 2025).

    Called with the lengths of the answers, it returns their λ. Give it to `TokenGAE` as `lmbda`.

    Examples:
        >>> LengthAdaptive(0.05)(torch.tensor([10.0, 100.0]))
        tensor([0.0000, 0.8000])
    """

    alpha: float

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, above=0)

    def __call__(self, lengths: Tensor) -> Tensor:
        return 1 - 1 / (self.alpha * lengths).clamp_min(1)


class _TokenReturns(BatchModule):
    """What the estimators share: the discount, and the one way in which a KL enters the reward."""

    layout: Tokens

    def __init__(self, gamma: Scalar, kl: KL | None, layout: Tokens) -> None:
        super().__init__(layout)
        check_type(f"{type(self).__name__}'s layout", layout, Tokens, "Tokens()")
        check_number("gamma", gamma, high=1)
        if kl is not None:
            check_type("kl", kl, KL, "a KL(coef)")
            check_choice("The estimator of a KL in the reward", kl.estimator, ("k1", "k2", "k3", "abs"))
        self.gamma = gamma
        self.kl = kl

    def _keys(self) -> tuple[list[Key], list[Key]]:
        layout = self.layout
        penalty = [] if self.kl is None else [layout.old_log_prob, layout.ref_log_prob]
        return [layout.token_mask, layout.reward, *self._reads(), *penalty], [
            layout.advantage,
            layout.value_target,
        ]

    def _reads(self) -> list[Key]:
        raise NotImplementedError

    def _rewards(self, view: BatchView, valid: Selection) -> Tensor:
        keys = [self.layout.reward]
        check_rewards(view, sample_rewards(view, keys), keys)
        reward = view.number(self.layout.reward)
        return credited(view, reward) if reward.shape == view.shape else on_last_token(reward, valid)

    def _penalty(self, view: BatchView, valid: Selection) -> Tensor | float:
        if self.kl is None:
            return 0.0
        old = view.log_prob(self.layout.old_log_prob, NO_OLD_LOG_PROB)
        return valid.blank(self.kl.coef * self.kl(old, view.log_prob(self.layout.ref_log_prob)))


class TokenGAE(_TokenReturns):
    """GAE along each answer, which ends at its last chosen token. Writes `advantage` and `value_target`.

    The reward is one per token, or one per answer, which goes to its last chosen token. A reward on a tool's
    output goes to the last chosen token before it.

    Args:
        critic: Writes `state_value`: at position `t`, the value before `tokens[:, t]` is chosen. With
            `None` it is read from the batch.
        gamma: The discount.
        lmbda: A number, or `LengthAdaptive(alpha)`.
        kl: Each token's reward loses `kl.coef` times KL(old ‖ ref).
        value_lmbda: A λ of its own for `value_target`.
        value_norm: The `ValueNorm` of the critic's `ValueTerm`, if it has one.
        layout: Where things are.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[0, 1, 1]], state_value=[[0.0, 0.2, 0.6]], batch_size=[1])
        >>> batch["next", "reward"] = torch.tensor([1.0])
        >>> o.TokenGAE(None, gamma=1.0, lmbda=0.5)(batch)["advantage"]
        tensor([[0.0000, 0.6000, 0.4000]])
    """

    def __init__(
        self,
        critic: nn.Module | None,
        *,
        gamma: Scalar,
        lmbda: Scalar | LengthAdaptive,
        kl: KL | None = None,
        value_lmbda: Scalar | LengthAdaptive | None = None,
        value_norm: ValueNorm | None = None,
        layout: Tokens = Tokens(),
    ) -> None:
        if critic is not None:
            check_module("critic", critic)
        check_value_norm(value_norm)
        super().__init__(gamma, kl, layout)
        for name, value in (("lmbda", lmbda), ("value_lmbda", lmbda if value_lmbda is None else value_lmbda)):
            if not callable(value):
                check_number(name, value, high=1)
        self.critic = critic
        self.lmbda = lmbda
        self.value_lmbda = value_lmbda
        self.value_norm = value_norm
        self._declare()

    def _reads(self) -> list[Key]:
        return [self.layout.state_value] if self.critic is None else keys_in(self.critic)

    def _write(self, view: BatchView) -> None:
        layout, valid = self.layout, view.decisions()
        reward = self._rewards(view, valid) - self._penalty(view, valid)
        if self.critic is not None:
            space = Workspace(view, valid)
            space.run(self.critic)
            view.write(layout.state_value, valid.blank(space.value()))
        value = valid.blank(in_reward_units(view.number(layout.state_value), self.value_norm))
        record_units(view, value, self.value_norm)
        next_value = shift_left(_to_go(value, 0.0, valid), 0)
        delta = valid.blank(reward + self.gamma * next_value - value)

        def estimate(lmbda: Scalar | LengthAdaptive) -> Tensor:
            if callable(lmbda):
                lmbda = lmbda(valid.sequence_sum(torch.ones_like(delta)))
            return valid.blank(_to_go(delta, wide(self.gamma) * wide(lmbda), valid))

        advantage = estimate(self.lmbda)
        view.write(layout.advantage, advantage)
        view.write(
            layout.value_target,
            value + (advantage if self.value_lmbda is None else estimate(self.value_lmbda)),
        )


class ReinforcePlusPlus(_TokenReturns):
    """Each token's discounted return, whitened over all tokens of the batch (Hu et al., 2025).

    Writes `advantage`, and the return before whitening as `value_target`.

    Args:
        gamma: The discount.
        baseline: One of `GroupAdvantage`'s, taken from each answer's reward first.
        kl: Each token's reward loses `kl.coef` times KL(old ‖ ref).
        kl_to_go: Whether a token also pays for the KL of later ones. If not, only for its own, as in NeMo-RL.
        layout: Where things are.
        process_group: The ranks that share the groups and the whitening.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1], [1, 0]], next={"reward": [1.0, 4.0]}, batch_size=[2])
        >>> o.ReinforcePlusPlus()(batch)["advantage"]
        tensor([[-0.5774, -0.5774],
                [ 1.1547,  0.0000]])
    """

    _choices: ClassVar = {"baseline": (None, *BASELINES, "given")}

    def __init__(
        self,
        *,
        gamma: Scalar = 1.0,
        baseline: str | None = None,
        kl: KL | None = None,
        kl_to_go: bool = True,
        layout: Tokens = Tokens(),
        process_group: Group = None,
    ) -> None:
        super().__init__(gamma, kl, layout)
        self.baseline, self.kl_to_go, self.process_group = baseline, kl_to_go, process_group
        self._declare()

    def _reads(self) -> list[Key]:
        return [] if self.baseline is None else self._centring(self.baseline).in_keys

    def _centring(self, baseline: str) -> GroupAdvantage:
        return GroupAdvantage(
            baseline=baseline, scale=None, layout=self.layout, process_group=self.process_group
        )

    def _write(self, view: BatchView) -> None:
        valid = view.decisions()
        centred = (
            None if self.baseline is None else self._centring(self.baseline)._advantage(view).reshape(-1, 1)
        )
        reward, penalty = self._rewards(view, valid), self._penalty(view, valid)
        if centred is not None:  # the baseline comes off at the end, where a final reward arrives
            reward = reward - on_last_token(valid.sequence_sum(reward), valid) + on_last_token(centred, valid)
        if self.kl_to_go:
            returns = _to_go(reward - penalty, self.gamma, valid)
        else:
            returns = _to_go(reward, self.gamma, valid) - penalty
        view.write(self.layout.value_target, valid.blank(returns))
        view.write(self.layout.advantage, valid.blank(whiten(returns, valid, (0, 1), self.process_group)))


def _to_go(x: Tensor, decay: Scalar, valid: Selection) -> Tensor:
    """The discounted sum over this and later chosen tokens. Other positions pass it on as it is."""
    return discounted_sum(x, torch.where(valid.dense(x.device), decay * torch.ones_like(x), 1))


def on_last_token(reward: Tensor, valid: Selection) -> Tensor:
    chosen = valid.dense(reward.device)
    return torch.where(chosen & (chosen.cumsum(-1) == valid.lengths()), reward, 0)
