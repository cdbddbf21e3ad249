"""Advantages per token. They run on through the rows of an episode, and skip the tokens not chosen."""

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
from objectives.batch.rewards import check_turns_are_paid, credited
from objectives.batch.selection import Selection
from objectives.batch.turns import Turns
from objectives.batch.value_units import record_units
from objectives.batch.view import BatchView
from objectives.functional.kl import KL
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

    def __init__(self, gamma: Scalar, kl: KL | None, layout: Tokens, process_group: Group) -> None:
        super().__init__(layout)
        check_type(f"{type(self).__name__}'s layout", layout, Tokens, "Tokens()")
        check_number("gamma", gamma, high=1)
        if kl is not None:
            check_type("kl", kl, KL, "a KL(coef)")
            check_choice("The estimator of a KL in the reward", kl.estimator, ("k1", "k2", "k3", "abs"))
        self.gamma = gamma
        self.kl = kl
        self.process_group = process_group

    def _keys(self) -> tuple[list[Key], list[Key]]:
        layout = self.layout
        penalty = [] if self.kl is None else [layout.old_log_prob, layout.ref_log_prob]
        return [layout.token_mask, layout.reward, *self._reads(), *penalty], [
            layout.advantage,
            layout.value_target,
        ]

    def _reads(self) -> list[Key]:
        raise NotImplementedError

    def _turns(self, view: BatchView) -> Turns:
        turns = Turns(view, self.process_group)
        turns.check_order()
        check_turns_are_paid(view, self.layout.reward, turns)
        return turns

    def _rewards(self, view: BatchView, valid: Selection, turns: Turns) -> Tensor:
        keys = [self.layout.reward]
        check_rewards(view, sample_rewards(view, keys), keys)
        reward = view.number(self.layout.reward)
        if reward.shape == view.shape:
            return credited(view, reward)
        # A turn without a chosen token passes its reward to the last chosen token before it.
        silent = ~valid.dense(reward.device).any(1, keepdim=True)
        return on_last_token(reward + turns.later(torch.where(silent, reward, 0), silent), valid)

    def _penalty(self, view: BatchView, valid: Selection) -> Tensor | float:
        if self.kl is None:
            return 0.0
        old = view.log_prob(self.layout.old_log_prob, NO_OLD_LOG_PROB)
        return valid.blank(self.kl.coef * self.kl(old, view.log_prob(self.layout.ref_log_prob)))


class TokenGAE(_TokenReturns):
    """GAE along each episode, which ends at its last chosen token. Writes `advantage` and `value_target`.

    The reward is one per token, or one per row, which goes to its last chosen token. A reward on a tool's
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
        process_group: The ranks that an episode's rows may span.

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
        process_group: Group = None,
    ) -> None:
        if critic is not None:
            check_module("critic", critic)
        check_value_norm(value_norm)
        super().__init__(gamma, kl, layout, process_group)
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
        layout, valid, turns = self.layout, view.decisions(), self._turns(view)
        reward = self._rewards(view, valid, turns) - self._penalty(view, valid)
        if self.critic is not None:
            space = Workspace(view, valid)
            space.run(self.critic)
            view.write(layout.state_value, valid.blank(space.value()))
        value = valid.blank(in_reward_units(view.number(layout.state_value), self.value_norm))
        record_units(view, value, self.value_norm)
        next_value = turns.to_go(value, _decay(0.0, value, valid))[:, 1:]
        delta = valid.blank(reward + self.gamma * next_value - value)

        def estimate(lmbda: Scalar | LengthAdaptive) -> Tensor:
            if callable(lmbda):
                lmbda = lmbda(turns.total(valid.sequence_sum(torch.ones_like(delta))))
            return valid.blank(_to_go(delta, wide(self.gamma) * wide(lmbda), valid, turns))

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
        baseline: One of `GroupAdvantage`'s, taken from each episode's reward first.
        kl: Each token's reward loses `kl.coef` times KL(old ‖ ref).
        kl_to_go: Whether a token also pays for the KL of later ones. If not, only for its own, as in NeMo-RL.
        layout: Where things are.
        process_group: The ranks that share the groups, the episodes and the whitening.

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
        super().__init__(gamma, kl, layout, process_group)
        self.baseline, self.kl_to_go = baseline, kl_to_go
        self._declare()

    def _reads(self) -> list[Key]:
        return [] if self.baseline is None else self._centring(self.baseline).in_keys

    def _centring(self, baseline: str) -> GroupAdvantage:
        return GroupAdvantage(
            baseline=baseline, scale=None, layout=self.layout, process_group=self.process_group
        )

    def _write(self, view: BatchView) -> None:
        valid, turns = view.decisions(), self._turns(view)
        centred = (
            None if self.baseline is None else self._centring(self.baseline)._advantage(view).reshape(-1, 1)
        )
        reward, penalty = self._rewards(view, valid, turns), self._penalty(view, valid)
        if centred is not None:  # the baseline comes off at the end, where a final reward arrives
            last, total = valid.only(is_last_turn(turns, valid)), turns.total(valid.sequence_sum(reward))
            reward = reward - on_last_token(total, last) + on_last_token(centred, last)
        if self.kl_to_go:
            returns = _to_go(reward - penalty, self.gamma, valid, turns)
        else:
            returns = _to_go(reward, self.gamma, valid, turns) - penalty
        view.write(self.layout.value_target, valid.blank(returns))
        view.write(self.layout.advantage, valid.blank(whiten(returns, valid, (0, 1), self.process_group)))


def _to_go(x: Tensor, decay: Scalar, valid: Selection, turns: Turns) -> Tensor:
    """The discounted sum over this and the episode's later chosen tokens."""
    return turns.to_go(x, _decay(decay, x, valid))[:, :-1]


def _decay(decay: Scalar, like: Tensor, valid: Selection) -> Tensor:
    """A position that was not chosen passes a sum on as it is."""
    return torch.where(valid.dense(like.device), decay * torch.ones_like(like), 1)


def is_last_turn(turns: Turns, valid: Selection) -> Tensor:
    """For each row, whether no later row of its episode has a chosen token."""
    speaks = torch.as_tensor(valid.lengths() > 0).float()
    return turns.later(speaks, 1 - speaks) == 0


def on_last_token(reward: Tensor, valid: Selection) -> Tensor:
    chosen = valid.dense(reward.device)
    return torch.where(chosen & (chosen.cumsum(-1) == valid.lengths()), reward, 0)
