"""An actor's log-probs of the stored actions, and the old log-probs that they are compared with."""

from typing import Any

from torch import Tensor, nn

from objectives._utils.keys import Key, show, show_all, with_suffix
from objectives._utils.numerics import add_up, widen
from objectives.batch.advice import NO_ACTOR, NO_OLD_LOG_PROB
from objectives.batch.layout import Keys, Layout, as_list
from objectives.scoring import old_policy
from objectives.scoring.actor_parts import Draw, OpaqueDraw, has_draw, stages_of
from objectives.scoring.modules import (
    check_module,
    keys_in,
    keys_out,
    random_layer_fault,
    read_by,
    refuse_llm_wrapper,
    unchain,
)
from objectives.scoring.reference import reference_kl
from objectives.scoring.stored_actions import Ratio, ScoredHead, other_actions
from objectives.scoring.workspace import Workspace


class HeadScorer:
    """Scores each head at its stored action.

    Attributes:
        trunk: The networks that come before the first draw.
        action_keys: For each head, where its action is stored; `head_keys` likewise for its old log-prob.
        joint_key: Where their sum is, if that is what to read.
    """

    def __init__(self, actor: nn.Module, stages: list[Any], layout: Layout) -> None:
        self._actor, self.stages, self.head_masks = actor, stages, layout.head_flags()
        self.draws: list[Draw] = []
        self.trunk: list[nn.Module] = []
        self.conditions: list[Key] = []  # what is read after a draw, which may be its action
        self.head_keys: dict[Key, Key] = {}
        self.joint_key = None
        for count, stage in enumerate(stages, start=1):
            if isinstance(stage, Draw):
                self._end = count
                self.draws.append(stage)
                self.head_keys.update(stage.log_prob_keys)
                self.joint_key = self.joint_key or stage.joint_key
            elif self.draws:
                self.conditions += keys_in(stage)
            else:
                self.trunk.append(stage)
        self.action_keys = dict(zip(self.head_keys, self.head_keys, strict=True))
        named = self.joint_key or self.head_masks or layout.old_log_prob or layout.action_keys()
        if named or len(set(self.head_keys.values())) < len(self.head_keys):
            self.action_keys, self.head_keys, self.joint_key = _named_keys(actor, self.draws, layout)
        self.old_keys = [self.joint_key] if self.joint_key else list(self.head_keys.values())

    @property
    def parameter_keys(self) -> list[Key]:
        return [key for draw in self.draws for key in draw.parameter_keys]

    def random_layer_fault(self) -> Exception | None:
        """The error for a layer such as dropout that the log-probs depend on."""
        used = [
            stage.module if isinstance(stage, OpaqueDraw) else stage for stage in self.stages[: self._end]
        ]
        return random_layer_fault(self._actor, used)

    @property
    def tanh_keys(self) -> list[Key]:
        """The stored parameters that are read if a tanh saturates."""
        return self.parameter_keys if any(draw.may_squash for draw in self.draws) else []

    @property
    def in_keys(self) -> list[Key]:
        return [*read_by(self.stages), *self.action_keys.values(), *self.head_masks.values()]

    def score(self, space: Workspace, start: int = 0, action: Keys | None = None) -> "HeadScores":
        heads: list[ScoredHead] = []
        places = (
            self.action_keys if action is None else other_actions([*self.action_keys], action, space.view)
        )
        active = {key: space.valid.only(space.view.flag(on)) for key, on in self.head_masks.items()}
        for stage in self.stages[start:]:
            if not isinstance(stage, Draw):
                space.run(stage)
                continue
            alone = active and len(stage.log_prob_keys) == 1
            used = active.get(stage.out_keys[0], space.valid) if alone else space.valid
            for key, head in stage.heads(space, used.guard).items():
                place = places[key]
                heads.append(ScoredHead(key, stage, head, space.view, place, active.get(key, space.valid)))
                if key in self.conditions:  # later heads see the action that was taken, not a new draw
                    space.set(key, heads[-1].condition(space.view.tensor(place).detach()))
        return HeadScores(self, space, heads)


class HeadScores:
    """An actor's scores of one batch. Each is per decision, and 0 outside the valid ones."""

    def __init__(self, scorer: HeadScorer, space: Workspace, heads: list[ScoredHead]) -> None:
        self.scorer, self.space, self.heads = scorer, space, heads
        self.log_prob = add_up([head.active.per_decision(head.log_prob) for head in heads])

    def old_log_prob(self) -> Tensor:
        joint = self.scorer.joint_key
        if joint is None or len(self.heads) == 1:
            return add_up([self.old_log_prob_of(head) for head in self.heads])
        stored = self.space.valid.blank(self.space.view.log_prob(joint, NO_OLD_LOG_PROB))
        return old_policy.at_stored_actions(stored, self.heads, self.scorer.draws, self.space)

    def old_log_prob_of(self, head: ScoredHead) -> Tensor:
        key = self.scorer.joint_key or self.scorer.head_keys[head.key]
        stored = head.stored_log_prob(self.space.view, key)
        return old_policy.at_stored_actions(stored, [head], self.scorer.draws, self.space)

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        return {head.key: head.entropy(ratio) for head in self.heads}

    def exact_kl(self) -> Tensor:
        return old_policy.exact_kl(self.scorer.draws, self.heads, self.space)

    def reference_kl(self, ratio: Ratio) -> Tensor:
        """What depends on a stored action is weighted by `ratio`, as if the live policy had drawn that."""
        parts, conditioned = [], False
        for head in self.heads:
            divergence, is_exact = reference_kl(head, self.space.view)
            parts.append(divergence if is_exact and not conditioned else ratio() * divergence)
            conditioned = conditioned or head.key in self.scorer.conditions
        return add_up(parts)

    def stored_entries(self) -> dict[Key, Tensor]:
        """What a collector would have stored, had this actor drawn the batch's actions."""
        entries = {self.scorer.head_keys[head.key]: head.active.blank(head.log_prob) for head in self.heads}
        joint = {} if self.scorer.joint_key is None else {self.scorer.joint_key: self.log_prob}
        return entries | joint | old_policy.fresh_parameters(self.scorer.draws, self.space)


class WrittenScorer:
    """Scores an actor that writes its log-prob itself. With no actor, the batch holds it."""

    def __init__(self, actor: nn.Module | None, layout: Layout) -> None:
        if layout.head_flags():
            raise ValueError("head_masks needs a probabilistic actor, whose heads can be told apart.")
        self._actor = actor
        self.stages = self.trunk = [] if actor is None else unchain(actor)
        self.layout = layout
        self.old_keys = layout.old_keys()
        self.parameter_keys: list[Key] = []
        self.tanh_keys: list[Key] = []

    @property
    def in_keys(self) -> list[Key]:
        return read_by(self.stages) if self.stages else [self.layout.log_prob]

    def random_layer_fault(self) -> Exception | None:
        return random_layer_fault(self._actor, self.stages)

    def score(self, space: Workspace, start: int = 0, action: Keys | None = None) -> "WrittenScores":
        if action is not None:
            raise ValueError(f"action={action!r} needs a probabilistic actor, which can score any action.")
        for module in self.stages[start:]:
            space.run(module)
        return WrittenScores(self, space)


class WrittenScores:
    """What such an actor wrote for one batch."""

    def __init__(self, scorer: WrittenScorer, space: Workspace) -> None:
        self.scorer, self.space = scorer, space
        self.heads: list[ScoredHead] = []
        self.log_prob = self._live(space.view.layout.log_prob)

    def old_log_prob(self) -> Tensor:
        parts = [self.space.view.log_prob(key, NO_OLD_LOG_PROB) for key in self.scorer.old_keys]
        return self.space.valid.blank(add_up(parts))

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        key = self.space.view.layout.entropy
        return {key: self._live(key)}

    def exact_kl(self) -> Tensor:
        return self._written_kl(self.space.view.layout.old_kl)

    def reference_kl(self, ratio: Ratio) -> Tensor:
        return self._written_kl(self.space.view.layout.ref_kl)

    def stored_entries(self) -> dict[Key, Tensor]:
        keys = self.scorer.old_keys
        if len(keys) != 1:
            raise ValueError(f"One log-prob cannot be written to {show_all(keys)}. Name one key.")
        return {self.space.view.layout.places(keys[0])[0]: self.log_prob}

    def _written_kl(self, key: Key) -> Tensor:
        try:
            return self._live(key)
        except KeyError:
            raise ValueError(
                f'estimator="exact" needs a probabilistic actor, or the live KL under {show(key)} beside the '
                'live log-prob. With log-probs alone, use "k3".'
            ) from None

    def _live(self, key: Key) -> Tensor:
        space = self.space
        entry = space.output(key, "actor") if self.scorer.stages else space.view.tensor(key, NO_ACTOR)
        return space.valid.blank(widen(space.view.fit_log_prob(key, entry)))


Scorer = WrittenScorer | HeadScorer
Scores = WrittenScores | HeadScores


def scorer_for(actor: nn.Module | None, layout: Layout) -> Scorer:
    """The scorer of `actor` as it is now. Keep it for one call only."""
    if actor is None:
        return WrittenScorer(None, layout)
    refuse_llm_wrapper(actor)
    actions = layout.action_keys()
    if actions is not None and isinstance(actor, nn.Module):
        stages = stages_of(actor)
        if has_draw(stages):
            return HeadScorer(actor, stages, layout)
    if any(place in keys_out(part) for part in unchain(actor) for place in layout.places(layout.log_prob)):
        return WrittenScorer(actor, layout)
    if actions is not None and isinstance(actor, nn.Module) and hasattr(actor, "get_dist"):
        stored = {key: with_suffix(key, "_log_prob") for key in actions or [layout.places("action")[0]]}
        return HeadScorer(actor, [OpaqueDraw(stored, None, [], keys_in(actor), actor)], layout)
    check_module("actor", actor)
    raise KeyError(
        f"The actor gives no log-prob: it writes {show_all(keys_out(actor))}, not {show(layout.log_prob)}. "
        "Make it write that key, or use a ProbabilisticActor with layout=Steps() or Agents(). "
        "If this is the critic, swap the arguments."
    )


def score_for_a_ratio(actor: nn.Module | None, space: Workspace) -> Scores:
    """The actor's scores, unless a layer such as dropout would make them differ at the next call."""
    scorer = scorer_for(actor, space.view.layout)
    if (fault := scorer.random_layer_fault()) is not None:
        raise fault
    return scorer.score(space)


def _named_keys(
    actor: nn.Module, draws: list[Draw], layout: Layout
) -> tuple[dict[Key, Key], dict[Key, Key], Key | None]:
    """By head, the keys of the actions and of the old log-probs; and of their sum, if that is read."""
    own = {key: stored for draw in draws for key, stored in draw.log_prob_keys.items()}
    listed = [key for key in getattr(actor, "dist_sample_keys", ()) if key in own]
    own = {key: own[key] for key in listed} if len(listed) == len(own) else own  # the order of a user's lists
    for key in layout.head_flags():
        if key not in own:
            raise ValueError(f"head_masks names {show(key)}, but the actor's heads are {show_all(own)}.")
    actions = _per_head("action", layout.action_keys() or [], {key: key for key in own})
    named, joint = as_list(layout.old_log_prob), {draw.joint_key for draw in draws}
    if len(named) == 1 and named[0] not in (*own.values(), *joint):
        if layout.head_flags() and len(own) > 1:
            raise ValueError(f"head_masks needs a log-prob per head, not the joint {show(named[0])}.")
        return actions, own, named[0]
    if len(named) > 1:
        return actions, _per_head("old_log_prob", named, own), None
    if len(set(own.values())) < len(own) or (len(own) > 1 and named and named[0] not in joint):
        raise ValueError(
            f"Heads {show_all(own)} need a log-prob each, but share {show_all(named or own.values())}. "
            "Give each its own key: build the actor under set_composite_lp_aggregate(False)."
        )
    # TorchRL's aggregated log-prob has summed the agents and the masked heads, so it cannot serve them.
    usable = len(joint) == 1 and not layout.head_flags() and not layout.per_agent
    return actions, own, joint.pop() if usable else None


def _per_head(name: str, named: list[Key], own: dict[Key, Key]) -> dict[Key, Key]:
    if all(key in own.values() for key in named):
        return own
    if len(named) != len(own):
        raise ValueError(f"{name} names {show_all(named)}, but needs a key for each of {show_all(own)}.")
    return dict(zip(own, named, strict=True))
