"""The two kinds of actor: one with distributions, and one that writes its log-prob itself."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from objectives._keys import Key, show, show_all
from objectives._numerics import add_up, align, constant, widen
from objectives.layout import Agents, Layout, Steps, as_list
from objectives.scoring.modules import check_module, keys_in, keys_out, unchain
from objectives.scoring.plan import Draw, Prepare, plan
from objectives.scoring.scores import NO_OLD_LOG_PROB, ScoredHead, fit_action, score_action
from objectives.scoring.workspace import Workspace
from objectives.selection import Selection


@dataclass
class Scores:
    """The joint live log-prob, 0 outside the valid decisions, and what it was made from."""

    log_prob: Tensor
    space: Workspace
    heads: list[ScoredHead] = field(default_factory=list)


class WrittenScorer:
    """An actor that writes `log_prob`, or none at all when the batch already holds it."""

    def __init__(self, actor: nn.Module | None, layout: Layout) -> None:
        if isinstance(layout, Steps) and layout.head_masks:
            raise ValueError("head_masks needs a probabilistic actor, whose heads can be told apart.")
        self.actor = actor
        self.stages: list[nn.Module | Draw] = [] if actor is None else list(unchain(actor))
        self.old_keys = layout._old_keys()
        self.in_keys = [layout.log_prob] if actor is None else keys_in(actor)
        self.parameter_keys: list[Key] = []

    def score(self, space: Workspace, start: int = 0) -> Scores:
        for module in self.stages[start:]:
            assert not isinstance(module, Draw)
            space.run(module)
        return Scores(self._live(space, space.view.layout.log_prob), space)

    def old_log_prob(self, scores: Scores) -> Tensor:
        parts = [scores.space.view.log_prob(key, NO_OLD_LOG_PROB) for key in self.old_keys]
        return scores.space.valid.blank(add_up(parts))

    def entropies(self, scores: Scores, ratio: Callable[[], Tensor]) -> dict[Key, Tensor]:
        key = scores.space.view.layout.entropy
        return {key: self._live(scores.space, key)}

    def exact_kl(self, scores: Scores) -> Tensor:
        raise ValueError('estimator="exact" needs a probabilistic actor. With log-probs alone, use "k3".')

    def stored_entries(self, scores: Scores) -> dict[Key, Tensor]:
        if len(self.old_keys) != 1:
            raise ValueError(f"One log-prob cannot be written to {show_all(self.old_keys)}. Name one key.")
        return {scores.space.view.layout._places(self.old_keys[0])[0]: scores.log_prob}

    def _live(self, space: Workspace, key: Key) -> Tensor:
        if self.actor is None:
            entry = space.view.tensor(key, "With actor=None the batch must hold it, with its graph.")
        else:
            entry = space.output(self.actor, key, "actor")
        return space.valid.blank(widen(space.view._fit_log_prob(key, entry)))


class DistributionScorer:
    """A probabilistic actor, with any number of heads."""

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
        return Scores(add_up([head.per_decision(head.log_prob) for head in heads]), space, heads)

    def old_log_prob(self, scores: Scores) -> Tensor:
        view = scores.space.view
        if self.joint_key is not None:
            if len(scores.heads) == 1:
                return scores.heads[0].stored_log_prob(view, self.joint_key)
            return scores.space.valid.blank(view.log_prob(self.joint_key, NO_OLD_LOG_PROB))
        return add_up([head.stored_log_prob(view, self.head_keys[head.key]) for head in scores.heads])

    def entropies(self, scores: Scores, ratio: Callable[[], Tensor]) -> dict[Key, Tensor]:
        found = {}
        for scored in scores.heads:
            exact = scored.head.entropy()
            found[scored.key] = (
                scored.estimated_entropy(ratio()) if exact is None else scored.per_decision(exact)
            )
        return found

    def exact_kl(self, scores: Scores) -> Tensor:
        shared = len(set(self.parameter_keys)) < len(self.parameter_keys)
        if shared or not all(draw.parameter_keys for draw in self.draws):
            raise ValueError(
                'estimator="exact" needs every head to store its distribution parameters under keys of its '
                f'own, but the actor\'s are {show_all(self.parameter_keys)}. Rename them, or use "k3".'
            )
        old, stored = {}, Workspace(scores.space.view, scores.space.valid)
        for draw in self.draws:
            old.update(draw.heads(stored, lambda entry: _widened(entry.detach())))
        return add_up([scored.kl_from(old[scored.key]) for scored in scores.heads])

    def stored_entries(self, scores: Scores) -> dict[Key, Tensor]:
        """What a collector would have stored, had this actor drawn the batch's actions."""
        entries = {self.head_keys[head.key]: head.active.blank(head.log_prob) for head in scores.heads}
        if self.joint_key is not None:
            entries[self.joint_key] = scores.log_prob
        for draw in self.draws:
            fresh = draw.parameters(scores.space)
            entries.update({key: fresh[key] for key in fresh if scores.space.view.find(key) is not None})
        return entries

    def _score_draw(self, draw: Draw, space: Workspace) -> list[ScoredHead]:
        view, valid, dims = space.view, space.valid, len(space.view.shape)
        narrowed = {}
        for key, flag in self.head_masks.items():
            if key in draw.log_prob_keys:
                narrowed[key] = valid.only(view.flag(flag))
        used = next(iter(narrowed.values())) if narrowed and len(draw.log_prob_keys) == 1 else valid
        scored = []
        for key, head in draw.heads(space, _guard(used)).items():
            active, place = narrowed.get(key, valid), self.action_keys[key]
            stored = view.tensor(place, "It is the action that the actor drew.")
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


Scorer = WrittenScorer | DistributionScorer


def scorer_for(actor: nn.Module | None, layout: Layout) -> Scorer:
    if actor is None:
        return WrittenScorer(None, layout)
    check_module("actor", actor)
    if isinstance(layout, Steps):
        stages = plan(actor)
        if any(isinstance(stage, Draw) for stage in stages):
            return DistributionScorer(actor, stages, layout)
    if not any(place in keys_out(actor) for place in layout._places(layout.log_prob)):
        raise KeyError(
            f"The actor gives no log-prob: it writes {show_all(keys_out(actor))}, "
            f"not {show(layout.log_prob)}. "
            "Make it write that key, or use a ProbabilisticActor with layout=Steps() or Agents(). "
            "If this is the critic, swap the arguments."
        )
    return WrittenScorer(actor, layout)


def _per_head(name: str, named: list[Key], own: dict[Key, Key]) -> dict[Key, Key]:
    if all(key in own.values() for key in named):
        return own
    if len(named) != len(own):
        raise ValueError(f"{name} names {show_all(named)}, but needs a key for each of {show_all(own)}.")
    return dict(zip(own, named, strict=True))


def _widened(entry: Tensor) -> Tensor:
    return widen(entry) if entry.is_floating_point() else entry


def _guard(used: Selection) -> Prepare:
    """Cut the gradient at unused parameters: a distribution may well make NaN there, and 0 · NaN is NaN."""
    mask = used.mask
    if mask is None:
        return _widened

    def prepare(entry: Tensor) -> Tensor:
        entry = _widened(entry)
        if not entry.requires_grad:
            return entry
        per_decision = entry.shape[: len(used.shape)] == used.shape
        return torch.where(align(mask if per_decision else mask.any(-1), entry), entry, entry.detach())

    return prepare
