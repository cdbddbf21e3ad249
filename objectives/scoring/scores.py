"""What an actor says about the stored actions of one batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from objectives._keys import Key, missing, show
from objectives._numerics import constant, same_but_for_ones
from objectives.kl import k3
from objectives.scoring.heads import Head
from objectives.scoring.plan import Draw
from objectives.selection import Selection
from objectives.view import BatchView

NO_OLD_LOG_PROB = (
    "It is the log-prob from the time of acting. Build the actor with return_log_prob=True, "
    "or run Rescore(actor) on the batch before the first update."
)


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
        """`x` summed over features, and 0 where the head is not active."""
        dims = len(self.active.shape)
        if x.ndim > dims:
            x = x.sum(tuple(range(dims, x.ndim)))
        return x if self.active.mask is None else self.active.blank(x)

    def stored_log_prob(self, view: BatchView, key: Key) -> Tensor:
        try:
            stored = view.tensor(key)
        except KeyError:
            raise missing(
                [key], view.batch, f"The head {show(self.key)} needs it. {NO_OLD_LOG_PROB}"
            ) from None
        if stored.is_floating_point() and same_but_for_ones(stored.shape, self.log_prob.shape):
            return self.per_decision(constant(stored))
        return self.active.blank(constant(view._fit_log_prob(key, stored)))

    def estimated_entropy(self, ratio: Tensor) -> Tensor:
        """-E[log p] from the stored action, which the importance `ratio` turns into a live sample."""
        log_prob = self.per_decision(self.log_prob)
        # The second term is 0, and adds the score-function gradient that sampling hides.
        fixed = log_prob.detach()
        return -ratio.detach() * (fixed + fixed * (log_prob - fixed))

    def kl_from(self, old: Head) -> Tensor:
        """KL(old ‖ live): the closed form, or else k3 at the stored action, which `old` drew."""
        exact = self.head.kl_from(old)
        if exact is not None:
            return self.per_decision(exact)
        return k3(self.per_decision(self.log_prob) - self.per_decision(old.log_prob(self.action)))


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
    try:
        return head.log_prob(action)
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error):
            raise
        raise ValueError(
            f"{show(key)} holds an action that its head does not have ({error}). "
            "Give the head a logit for each action, counted from 0."
        ) from error
