"""One head, scored at the action that the batch holds."""

from collections.abc import Callable
from typing import NoReturn

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, join, missing, path, show, show_all
from objectives._utils.numerics import align, constant, same_but_for_ones, widen
from objectives.batch.advice import NO_OLD_LOG_PROB
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.scoring.actor_parts import Draw
from objectives.scoring.heads import Head

THE_ACTION = "It is the action that the actor drew."

Ratio = Callable[[], Tensor]
"""Gives the importance ratio, which only an estimated entropy needs."""


class ScoredHead:
    """One head, scored at the action that is stored at `place`.

    Attributes:
        active: The valid decisions at which the head had an effect.
        log_prob: As the distribution gives it, before any sum over features.
    """

    def __init__(
        self, key: Key, draw: Draw, head: Head, view: BatchView, place: Key, active: Selection
    ) -> None:
        self.key, self.place, self.draw, self.head, self.active = key, place, draw, head, active
        self.per_decision, shape = active.per_decision, head.action_shape
        action, dims = view.tensor(place, THE_ACTION), len(view.shape)
        whole = not action.is_floating_point()
        if shape[:dims] != view.shape or (whole and head.is_continuous()):
            _refuse_head(key, head, view, place)
        if action.shape != shape:
            action = fit_action(place, action, shape)
        self.action = action if whole else constant(action)
        if active.mask is not None:
            self.action = torch.where(align(active.mask, action), self.action, head.any_action(self.action))
        try:
            self.log_prob = widen(head.log_prob(self.action))
        except (IndexError, RuntimeError) as error:
            _refuse_range(place, error)
        if self.log_prob.ndim < dims:
            view.fit_log_prob(draw.log_prob_keys[key], self.log_prob)  # refuses it

    def condition(self, stored: Tensor) -> Tensor:
        """The stored action, as a later network can embed it also where it is excluded."""
        return torch.where(
            align(self.active.dense(stored.device), stored), stored, self.head.in_range(stored)
        )

    def stored_log_prob(self, view: BatchView, key: Key) -> Tensor:
        """The old log-prob, which is stored in the shape of the live one or already summed."""
        try:
            stored = view.tensor(key)
        except KeyError:
            raise missing(
                [key], view.batch, f"The head {show(self.key)} needs it. {NO_OLD_LOG_PROB}"
            ) from None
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


def other_actions(heads: list[Key], named: Key | list[Key], view: BatchView) -> dict[Key, Key]:
    """Where each head's action is, given a key for each head, or one key under which they all lie."""
    keys = named if isinstance(named, list) else [_under(named, head, view) for head in heads]
    if len(set(keys)) != len(keys) or len(keys) != len(heads):
        raise ValueError(
            f"action={named!r} does not hold an action for each of {show_all(heads)}. "
            "Store each head's under its name there, or give a list with a key for each."
        )
    return dict(zip(heads, keys, strict=True))


def _under(key: Key, head: Key, view: BatchView) -> Key:
    places = (join(key, path(head)[start:]) for start in range(len(path(head))))
    is_nested = isinstance(view.batch.get(view.find(key) or key, None), TensorDictBase)
    return next(filter(view.find, places), key) if is_nested else key


def fit_action(key: Key, action: Tensor, shape: torch.Size) -> Tensor:
    """A stored action of the wrong shape would broadcast, and be summed away as features."""
    if same_but_for_ones(action.shape, shape) or same_but_for_ones(shape, action.shape):
        return action.reshape(shape)
    raise ValueError(
        f"{show(key)} has shape {list(action.shape)}, but its distribution draws {list(shape)}. "
        "Store the action as the actor wrote it, and check one-hot against index encoding."
    )


def _refuse_head(key: Key, head: Head, view: BatchView, place: Key) -> NoReturn:
    if head.action_shape[: len(view.shape)] != view.shape:
        raise ValueError(
            f"The head {show(key)} draws {list(head.action_shape)}, but there is one decision per "
            f"{view.layout.decision}, {list(view.shape)}. Check the layout and its parameters."
        )
    action = fit_action(place, view.tensor(place), head.action_shape)
    raise ValueError(
        f"{show(place)} has dtype {action.dtype}, but its head is continuous. "
        "Store the action as the actor wrote it, and let the environment round a copy."
    )


def _refuse_range(key: Key, error: Exception) -> NoReturn:
    if "out of bounds" not in str(error):
        raise error
    raise ValueError(
        f"{show(key)} holds an action that its head does not have ({error}). "
        "Give the head a logit for each action, counted from 0."
    ) from error
