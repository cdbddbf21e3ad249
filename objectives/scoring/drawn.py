"""A probabilistic actor, with any number of heads, scored head by head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from objectives._utils.keys import Key, show, show_all
from objectives._utils.numerics import add_up, align, constant, widen
from objectives.batch.layout import Agents, Steps, as_list
from objectives.batch.selection import Selection
from objectives.batch.view import NO_OLD_LOG_PROB, BatchView
from objectives.scoring.modules import keys_in
from objectives.scoring.plan import Draw
from objectives.scoring.scores import (
    THE_ACTION,
    Outline,
    Ratio,
    ScoredHead,
    Scores,
    fit_action,
    score_action,
)
from objectives.scoring.workspace import Workspace


class DistributionScorer:
    def __init__(self, actor: nn.Module, stages: list[nn.Module | Draw], layout: Steps) -> None:
        self.stages = stages
        self.draws = [stage for stage in stages if isinstance(stage, Draw)]
        own = {key: stored for draw in self.draws for key, stored in draw.log_prob_keys.items()}
        listed = [key for key in getattr(actor, "dist_sample_keys", ()) if key in own]
        order = listed if len(listed) == len(own) else list(own)
        self.head_masks = dict(layout.head_masks or {})
        for key in self.head_masks:
            if key not in own:
                raise ValueError(f"head_masks names {show(key)}, but the actor's heads are {show_all(own)}.")
        self.action_keys = _per_head("action", as_list(layout.action), {key: key for key in order})
        self.joint_key, self.head_keys = self._old_keys(layout, {key: own[key] for key in order})
        self.old_keys = [self.joint_key] if self.joint_key else list(self.head_keys.values())
        self.parameter_keys = [key for draw in self.draws for key in draw.parameter_keys]
        self.in_keys = [*keys_in(actor), *self.action_keys.values(), *self.head_masks.values()]
        self.conditions = [key for stage in stages if not isinstance(stage, Draw) for key in keys_in(stage)]

    def score(self, space: Workspace, start: int = 0) -> Scores:
        heads = []
        for stage in self.stages[start:]:
            if isinstance(stage, Draw):
                heads.extend(self._score_draw(stage, space))
            else:
                space.run(stage)
        return _HeadScores(self, space, heads)

    def old_log_prob(self, view: BatchView, valid: Selection, heads: Sequence[Outline]) -> Tensor:
        """The sum of what the collector stored for these heads."""
        if self.joint_key is not None and len(heads) > 1:
            return valid.blank(view.log_prob(self.joint_key, NO_OLD_LOG_PROB))
        return add_up(
            [view._head_log_prob(self.joint_key or self.head_keys[head[0]], *head) for head in heads]
        )

    def _score_draw(self, draw: Draw, space: Workspace) -> list[ScoredHead]:
        view, valid, dims = space.view, space.valid, len(space.view.shape)
        narrowed = {}
        for key, flag in self.head_masks.items():
            if key in draw.log_prob_keys:
                narrowed[key] = valid.only(view.flag(flag))
        used = next(iter(narrowed.values())) if narrowed and len(draw.log_prob_keys) == 1 else valid
        scored = []
        for key, head in draw.heads(space, used._guard).items():
            active, place = narrowed.get(key, valid), self.action_keys[key]
            stored = view.tensor(place, THE_ACTION)
            stored = constant(stored) if stored.is_floating_point() else stored
            if head.action_shape[:dims] != view.shape:
                raise ValueError(
                    f"The head {show(key)} draws {list(head.action_shape)}, but there is one decision per "
                    f"{view.layout._decision}, {list(view.shape)}. Check the layout and its parameters."
                )
            action = active.blank(fit_action(place, stored, head.action_shape))
            log_prob = widen(score_action(place, head, action))
            if log_prob.ndim < dims:
                raise view._wrong_shape(self.head_keys[key], log_prob)
            scored.append(ScoredHead(key, draw, head, action, active, log_prob))
            if key in self.conditions:  # later heads see the action that was taken, not a new draw
                stored = view.tensor(place).detach()
                mask = align(active.dense(stored.device), stored)
                space.set(key, torch.where(mask, stored, head.in_range(stored)))
        return scored

    def _old_keys(self, layout: Steps, own: dict[Key, Key]) -> tuple[Key | None, dict[Key, Key]]:
        """The key of the joint old log-prob if that is what to read, and each head's key."""
        named = as_list(layout.old_log_prob)
        joint = {draw.joint_key for draw in self.draws}
        # TorchRL's aggregated log-prob has summed the agents and the masked heads, so it cannot serve them.
        usable = len(joint) == 1 and not self.head_masks and not isinstance(layout, Agents)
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
    def __init__(self, scorer: DistributionScorer, space: Workspace, heads: list[ScoredHead]) -> None:
        self.scorer, self.space, self.heads = scorer, space, heads
        self.log_prob = add_up([head.per_decision(head.log_prob) for head in heads])

    def old_log_prob(self) -> Tensor:
        outlines = [(head.key, head.log_prob.shape, head.active) for head in self.heads]
        return self.scorer.old_log_prob(self.space.view, self.space.valid, outlines)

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
            old.update(draw.heads(stored, lambda entry: stored.valid._guard(entry.detach())))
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
