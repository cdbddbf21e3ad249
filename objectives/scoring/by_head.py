"""A probabilistic actor, with any number of heads, scored head by head."""

from typing import Any

from torch import Tensor, nn

from objectives._utils.keys import Key
from objectives._utils.numerics import add_up
from objectives.batch.advice import NO_OLD_LOG_PROB
from objectives.batch.layout import Layout
from objectives.scoring import stored
from objectives.scoring.draws import Draw
from objectives.scoring.modules import keys_in, read_by
from objectives.scoring.naming import named_keys
from objectives.scoring.scores import Ratio, ScoredHead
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
        self.draws: list[Draw] = []
        self.trunk: list[nn.Module] = []
        self._conditions: list[Key] = []  # what is read after a draw, which may be its action
        self.head_keys: dict[Key, Key] = {}
        self.joint_key = None
        for stage in stages:
            if isinstance(stage, Draw):
                self.draws.append(stage)
                self.head_keys.update(stage.log_prob_keys)
                self.joint_key = self.joint_key or stage.joint_key
            elif self.draws:
                self._conditions += keys_in(stage)
            else:
                self.trunk.append(stage)
        self.action_keys = dict(zip(self.head_keys, self.head_keys, strict=True))
        named = self.joint_key or self.head_masks or layout.old_log_prob or layout.action_keys()
        if named or len(set(self.head_keys.values())) < len(self.head_keys):
            self.action_keys, self.head_keys, self.joint_key = named_keys(actor, self.draws, layout)
        self.old_keys = [self.joint_key] if self.joint_key else list(self.head_keys.values())

    @property
    def parameter_keys(self) -> list[Key]:
        return [key for draw in self.draws for key in draw.parameter_keys]

    @property
    def in_keys(self) -> list[Key]:
        return [*read_by(self.stages), *self.action_keys.values(), *self.head_masks.values()]

    def score(self, space: Workspace, start: int = 0) -> "HeadScores":
        heads, active = (
            [],
            {key: space.valid.only(space.view.flag(on)) for key, on in self.head_masks.items()},
        )
        for stage in self.stages[start:]:
            if not isinstance(stage, Draw):
                space.run(stage)
                continue
            alone = active and len(stage.log_prob_keys) == 1
            used = active.get(stage.out_keys[0], space.valid) if alone else space.valid
            for key, head in stage.heads(space, used.guard).items():
                place = self.action_keys[key]
                heads.append(ScoredHead(key, stage, head, space.view, place, active.get(key, space.valid)))
                if key in self._conditions:  # later heads see the action that was taken, not a new draw
                    space.set(key, heads[-1].condition(space.view.tensor(place).detach()))
        return HeadScores(self, space, heads)


class HeadScores:
    """An actor's scores of one batch. Each is per decision, and 0 outside the valid ones."""

    def __init__(self, scorer: HeadScorer, space: Workspace, heads: list[ScoredHead]) -> None:
        self.scorer, self.space, self.heads = scorer, space, heads
        self.log_prob = add_up([head.active.per_decision(head.log_prob) for head in heads])

    def old_log_prob(self) -> Tensor:
        view, joint, keys = self.space.view, self.scorer.joint_key, self.scorer.head_keys
        if joint is not None and len(self.heads) > 1:
            return self.space.valid.blank(view.log_prob(joint, NO_OLD_LOG_PROB))
        return add_up([head.stored_log_prob(view, joint or keys[head.key]) for head in self.heads])

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        return {head.key: head.entropy(ratio) for head in self.heads}

    def exact_kl(self) -> Tensor:
        return stored.exact_kl(self.scorer.draws, self.heads, self.space)

    def stored_entries(self) -> dict[Key, Tensor]:
        """What a collector would have stored, had this actor drawn the batch's actions."""
        entries = {self.scorer.head_keys[head.key]: head.active.blank(head.log_prob) for head in self.heads}
        joint = {} if self.scorer.joint_key is None else {self.scorer.joint_key: self.log_prob}
        return entries | joint | stored.fresh_parameters(self.scorer.draws, self.space)
