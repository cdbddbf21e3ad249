"""What an actor says about the stored actions of one batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from objectives._utils.keys import Key, show
from objectives._utils.numerics import constant, same_but_for_ones
from objectives.batch.advice import NO_OLD_LOG_PROB
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.functional.kl import k3
from objectives.scoring.draws import Draw
from objectives.scoring.heads import Head
from objectives.scoring.workspace import Workspace

Ratio = Callable[[], Tensor]
"""Gives the importance ratio, which only an estimated entropy needs."""

THE_ACTION = "It is the action that the actor drew."


@dataclass
class ScoredHead:
    """One head, scored at its stored action.

    Attributes:
        active: The valid decisions at which the head had an effect.
        log_prob: As the distribution gives it, before any sum over features.
    """

    key: Key
    draw: Draw
    head: Head
    action: Tensor
    active: Selection
    log_prob: Tensor

    def per_decision(self, x: Tensor) -> Tensor:
        return self.active.per_decision(x)

    def stored_log_prob(self, view: BatchView, key: Key) -> Tensor:
        """The old log-prob, which is stored in the shape of the live one or already summed."""
        stored = view.tensor(key, f"The head {show(self.key)} needs it. {NO_OLD_LOG_PROB}")
        if not (stored.is_floating_point() and same_but_for_ones(stored.shape, self.log_prob.shape)):
            stored = view.fit_log_prob(key, stored)
        return self.per_decision(constant(stored))

    def entropy(self, ratio: Ratio) -> Tensor:
        """The closed form, or else -E[log p] from the stored action, which `ratio` makes a live sample."""
        exact = self.head.entropy()
        if exact is not None:
            return self.per_decision(exact)
        log_prob = self.per_decision(self.log_prob)
        # The second term is 0, and adds the score-function gradient that sampling hides.
        fixed = log_prob.detach()
        return -ratio().detach() * (fixed + fixed * (log_prob - fixed))

    def kl_from(self, old: Head) -> Tensor:
        """KL(old ‖ live): the closed form, or else k3 at the stored action, which `old` drew."""
        exact = self.head.kl_from(old)
        if exact is not None:
            return self.per_decision(exact)
        return k3(self.per_decision(self.log_prob) - self.per_decision(old.log_prob(self.action)))


class Scores:
    """An actor's scores of one batch. Each is per decision, and 0 outside the valid ones.

    Attributes:
        log_prob: The joint live log-prob.
        space: The batch, with what the actor has written.
        heads: Empty where the actor has no distribution.
    """

    log_prob: Tensor
    space: Workspace
    heads: list[ScoredHead]

    def old_log_prob(self) -> Tensor:
        """The joint log-prob that the collector stored."""
        raise NotImplementedError

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        """The live entropy of each head."""
        raise NotImplementedError

    def exact_kl(self) -> Tensor:
        """KL(old ‖ live), from the stored distribution parameters."""
        raise NotImplementedError

    def stored_entries(self) -> dict[Key, Tensor]:
        """What a collector would have stored, had this actor drawn the batch's actions."""
        raise NotImplementedError


def fit_action(key: Key, action: Tensor, shape: torch.Size) -> Tensor:
    """A stored action of the wrong shape would broadcast, and be summed away as features."""
    if action.shape == shape:
        return action
    if same_but_for_ones(action.shape, shape) or same_but_for_ones(shape, action.shape):
        return action.reshape(shape)
    raise ValueError(
        f"{show(key)} has shape {list(action.shape)}, but its distribution draws {list(shape)}. "
        "Store the action as the actor wrote it, and check one-hot against index encoding."
    )


def score_action(key: Key, head: Head, action: Tensor) -> Tensor:
    if not action.is_floating_point() and head.is_continuous():
        raise ValueError(
            f"{show(key)} has dtype {action.dtype}, but its head is continuous. "
            "Store the action as the actor wrote it, and let the environment round a copy."
        )
    try:
        return head.log_prob(action)
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error):
            raise
        raise ValueError(
            f"{show(key)} holds an action that its head does not have ({error}). "
            "Give the head a logit for each action, counted from 0."
        ) from error
