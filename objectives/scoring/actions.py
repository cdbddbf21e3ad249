"""Stored actions that do not fit their head."""

from typing import NoReturn

import torch
from torch import Tensor

from objectives._utils.keys import Key, show
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.view import BatchView
from objectives.scoring.heads import Head

THE_ACTION = "It is the action that the actor drew."


def fit_action(key: Key, action: Tensor, shape: torch.Size) -> Tensor:
    """A stored action of the wrong shape would broadcast, and be summed away as features."""
    if same_but_for_ones(action.shape, shape) or same_but_for_ones(shape, action.shape):
        return action.reshape(shape)
    raise ValueError(
        f"{show(key)} has shape {list(action.shape)}, but its distribution draws {list(shape)}. "
        "Store the action as the actor wrote it, and check one-hot against index encoding."
    )


def refuse_head(key: Key, head: Head, view: BatchView, place: Key) -> NoReturn:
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


def refuse_range(key: Key, error: Exception) -> NoReturn:
    if "out of bounds" not in str(error):
        raise error
    raise ValueError(
        f"{show(key)} holds an action that its head does not have ({error}). "
        "Give the head a logit for each action, counted from 0."
    ) from error
