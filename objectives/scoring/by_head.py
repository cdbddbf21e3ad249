"""A probabilistic actor, with any number of heads, scored head by head."""

from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from objectives._utils.keys import Key, show, show_all
from objectives._utils.numerics import add_up, align, constant, widen
from objectives.batch.advice import NO_OLD_LOG_PROB
from objectives.batch.layout import Layout, as_list
from objectives.scoring.draws import NO_PARAMETERS, Draw
from objectives.scoring.modules import keys_in, read_by
from objectives.scoring.scores import (
    THE_ACTION,
    Ratio,
    ScoredHead,
    Scores,
    fit_action,
    score_action,
)
from objectives.scoring.workspace import Workspace


class HeadScorer:
    """Scores each head at its stored action.

    Attributes:
        trunk: The networks that come before the first draw.
        action_keys: For each head, where its action is stored; `head_keys` likewise for its old log-prob.
        joint_key: Where their sum is, if that is what to read.
    """

    def __init__(self, actor: nn.Module, stages: list[Any], layout: Layout) -> None:
        self.stages, self.head_masks = stages, layout.head_flags()
        self.draws = [stage for stage in stages if isinstance(stage, Draw)]
        self.trunk = list(takewhile(lambda stage: not isinstance(stage, Draw), stages))
        own = {key: stored for draw in self.draws for key, stored in draw.log_prob_keys.items()}
        for key in self.head_masks:
            if key not in own:
                raise ValueError(f"head_masks names {show(key)}, but the actor's heads are {show_all(own)}.")
        if layout.action_keys() or layout.old_log_prob:  # lists of keys are in the order that the actor gives
            listed = [key for key in getattr(actor, "dist_sample_keys", ()) if key in own]
            own = {key: own[key] for key in listed} if len(listed) == len(own) else own
        self.action_keys = _per_head("action", layout.action_keys() or [], {key: key for key in own})
        self.joint_key, self.head_keys = self._old_keys(layout, own)
        self.old_keys = [self.joint_key] if self.joint_key else list(self.head_keys.values())

    @property
    def parameter_keys(self) -> list[Key]:
        return [key for draw in self.draws for key in draw.parameter_keys]

    @property
    def in_keys(self) -> list[Key]:
        return [*read_by(self.stages), *self.action_keys.values(), *self.head_masks.values()]

    def score(self, space: Workspace, start: int = 0) -> Scores:
        heads = []
        later = [
            key for stage in self.stages[start:] if not isinstance(stage, Draw) for key in keys_in(stage)
        ]
        for stage in self.stages[start:]:
            if isinstance(stage, Draw):
                heads += self._score_draw(stage, space, later)
            else:
                space.run(stage)
        return _HeadScores(self, space, heads)

    def _score_draw(self, draw: Draw, space: Workspace, later: list[Key]) -> list[ScoredHead]:
        view, valid, dims = space.view, space.valid, len(space.view.shape)
        narrowed = {
            key: valid.only(view.flag(on)) for key, on in self.head_masks.items() if key in draw.out_keys
        }
        used = next(iter(narrowed.values())) if narrowed and len(draw.log_prob_keys) == 1 else valid
        scored = []
        for key, head in draw.heads(space, used.guard).items():
            active, place = narrowed.get(key, valid), self.action_keys[key]
            stored = view.tensor(place, THE_ACTION)
            stored = constant(stored) if stored.is_floating_point() else stored
            if head.action_shape[:dims] != view.shape:
                raise ValueError(
                    f"The head {show(key)} draws {list(head.action_shape)}, but there is one decision per "
                    f"{view.layout.decision}, {list(view.shape)}. Check the layout and its parameters."
                )
            action = active.blank(fit_action(place, stored, head.action_shape))
            log_prob = widen(score_action(place, head, action))
            if log_prob.ndim < dims:
                view.fit_log_prob(self.head_keys[key], log_prob)  # refuses it
            scored.append(ScoredHead(key, draw, head, action, active, log_prob))
            if key in later:  # later heads see the action that was taken, not a new draw
                stored = view.tensor(place).detach()
                mask = align(active.dense(stored.device), stored)
                space.set(key, torch.where(mask, stored, head.in_range(stored)))
        return scored

    def _old_keys(self, layout: Layout, own: dict[Key, Key]) -> tuple[Key | None, dict[Key, Key]]:
        """The key of the joint old log-prob if that is what to read, and each head's key."""
        named = as_list(layout.old_log_prob)
        joint = {draw.joint_key for draw in self.draws}
        # TorchRL's aggregated log-prob has summed the agents and the masked heads, so it cannot serve them.
        usable = len(joint) == 1 and not self.head_masks and not layout.per_agent
        if len(named) == 1 and named[0] not in (*own.values(), *joint):
            if self.head_masks and len(own) > 1:
                raise ValueError(f"head_masks needs a log-prob per head, not the joint {show(named[0])}.")
            return named[0], own
        if len(named) > 1:
            return None, _per_head("old_log_prob", named, own)
        if len(set(own.values())) < len(own) or (len(own) > 1 and named and named[0] not in joint):
            raise ValueError(
                f"Heads {show_all(own)} need a log-prob each, but share {show_all(named or own.values())}. "
                "Give each its own key: build the actor under set_composite_lp_aggregate(False)."
            )
        return (joint.pop() if usable else None), own


class _HeadScores(Scores):
    def __init__(self, scorer: HeadScorer, space: Workspace, heads: list[ScoredHead]) -> None:
        self.scorer, self.space, self.heads = scorer, space, heads
        self.log_prob = add_up([head.per_decision(head.log_prob) for head in heads])

    def old_log_prob(self) -> Tensor:
        scorer, view = self.scorer, self.space.view
        if scorer.joint_key is not None and len(self.heads) > 1:
            return self.space.valid.blank(view.log_prob(scorer.joint_key, NO_OLD_LOG_PROB))
        return add_up(
            [
                head.stored_log_prob(view, scorer.joint_key or scorer.head_keys[head.key])
                for head in self.heads
            ]
        )

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        return {head.key: head.entropy(ratio) for head in self.heads}

    def exact_kl(self) -> Tensor:
        keys, draws = self.scorer.parameter_keys, self.scorer.draws
        if len(set(keys)) < len(keys) or not all(draw.parameter_keys for draw in draws):
            raise ValueError(
                'estimator="exact" needs every head to store its distribution parameters under keys of its '
                f'own, but the actor\'s are {show_all(keys)}. Rename them, or use "k3".'
            )
        old, stored = {}, Workspace(self.space.view, self.space.valid)
        for draw in draws:
            for key in draw.parameters(self.space):
                stored.view.tensor(key, NO_PARAMETERS)
            old.update(draw.heads(stored, lambda entry: stored.valid.guard(entry.detach())))
        return add_up([head.kl_from(old[head.key]) for head in self.heads])

    def stored_entries(self) -> dict[Key, Tensor]:
        scorer, space = self.scorer, self.space
        entries = {scorer.head_keys[head.key]: head.active.blank(head.log_prob) for head in self.heads}
        if scorer.joint_key is not None:
            entries[scorer.joint_key] = self.log_prob
        for draw in scorer.draws:
            fresh = draw.parameters(space)
            entries.update({key: fresh[key] for key in fresh if space.view.find(key) is not None})
        return entries


def _per_head(name: str, named: list[Key], own: dict[Key, Key]) -> dict[Key, Key]:
    if all(key in own.values() for key in named):
        return own
    if len(named) != len(own):
        raise ValueError(f"{name} names {show_all(named)}, but needs a key for each of {show_all(own)}.")
    return dict(zip(own, named, strict=True))
