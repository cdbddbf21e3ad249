"""Which decision, and which sequence, a reward belongs to."""

import torch
from torch import Tensor

from objectives._utils.checks import BatchFault
from objectives._utils.keys import Key, show
from objectives.batch.selection import Selection
from objectives.batch.turns import Turns
from objectives.batch.view import BatchView


def rewarded(view: BatchView, device: torch.device) -> Tensor:
    """Where a reward per decision counts: at the decisions, and on what follows one, such as tool output.

    Without an attention mask, all that follows the last decision is taken for padding.
    """
    decisions = view.decisions()
    counts = view.real().dense(device) & view.attended().dense(device) & (decisions.latest(device) >= 0)
    if view.layout.padding_in(view.batch):
        return counts
    return counts & (decisions.dense(device).flip(-1).cumsum(-1).flip(-1) > 0)


def credited(view: BatchView, reward: Tensor) -> Tensor:
    """A reward per position, each moved to the last decision up to it. Only a decision's may be NaN."""
    decisions = view.decisions()
    passed = rewarded(view, reward.device) & ~decisions.dense(reward.device) & reward.isfinite()
    owner = decisions.latest(reward.device).clamp_min(0)
    return decisions.blank(reward).scatter_add(-1, owner, torch.where(passed, reward, 0))


def sample_reward(view: BatchView, key: Key, decisions: Selection) -> Tensor:
    """One reward per sequence: the stored one, or the sum of what is credited to its decisions."""
    reward = view.number(key)
    if reward.shape != view.shape or not view.has_sequences or view.shape[-1] == 1:
        return reward
    repeated = view.attended().is_repeated(reward)
    total = decisions.sequence_sum(credited(view, reward))
    return total if repeated is None else torch.where(repeated, reward, total)


def lost_reward(view: BatchView, key: Key) -> BatchFault | None:
    """The error for rows of tokens whose reward lies where it is ignored. It makes the device wait."""
    reward = view.tensor(key)
    if not view.layout.choices_in(view.batch) or reward.shape[:2] != view.shape or view.shape[1] < 2:
        return None
    paid = _is_paid(view, reward)
    counts, chosen = rewarded(view, paid.device), view.decisions().dense(paid.device)
    behind = ~counts & (chosen.cumsum(-1) > 0)
    # A score that was added to the last column, beside rewards for each token.
    added = paid[:, -1] & behind[:, -1] & ((paid & behind).sum(1) == 1) & (behind.sum(1) > 1)
    lost = (chosen.any(1) & paid.any(1) & (added | ~(paid & counts).any(1))).nonzero().flatten().tolist()
    if not lost:
        return None
    return BatchFault(
        "lost_reward",
        f"In {len(lost)} rows (first {lost[0]}), the reward in {show(key)} lies on padding or on the prompt, "
        "where it would be ignored. Without an attention mask, all that follows the last chosen token is "
        "padding. Store one reward per row, or put it on the last chosen token.",
    )


def check_turns_are_paid(view: BatchView, key: Key, turns: Turns) -> None:
    """A later turn's prompt may repeat the earlier turns, so a reward on it may or may not be a new one."""
    reward = view.tensor(key)
    if view.layout.episodes_in(view.batch) and reward.shape[:2] == view.shape and view.shape[1] > 1:
        prompt = view.attended().dense(reward.device) & (view.decisions().latest(reward.device) < 0)
        paid = turns.gathered((_is_paid(view, reward) & prompt).any(1)).cpu()
        advice = "Put it on the last chosen token of the turn that earned it, or store one reward per row."
        turns.refuse(paid & turns.are_later(), f"has {show(key)} on a later turn's prompt. {advice}")


def _is_paid(view: BatchView, reward: Tensor) -> Tensor:
    return (reward.reshape(*view.shape, -1).nan_to_num(0.0, 0.0, 0.0) != 0).any(-1)


def check_nothing_lost(view: BatchView, key: Key) -> None:
    if (fault := lost_reward(view, key)) is not None:
        raise fault
