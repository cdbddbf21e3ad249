"""The fast path for the commonest actors: independent categorical and normal heads, scored together.

Most losses need only the sums over the heads. So alike heads are stacked, and each formula runs once for
all of them. Whatever is unusual about a call, and every mistake, is left to `DistributionScorer`.
"""

import torch
from torch import Tensor, nn

from objectives._utils.keys import Key
from objectives._utils.numerics import add_up, constant
from objectives.batch.selection import Selection
from objectives.scoring.drawn import DistributionScorer
from objectives.scoring.heads import HALF_LOG_2PI, _Categorical, _IndependentNormal, _Normal, finite
from objectives.scoring.plan import _ClosedDraw
from objectives.scoring.scorers import Scorer
from objectives.scoring.scores import THE_ACTION, Ratio, Scores, is_out_of_range
from objectives.scoring.workspace import Workspace

# Moving the classes to the front is a copy. With many of them, it costs more than stacking saves.
_MOST_CLASSES = 32

_Choice = tuple[Tensor, Tensor]  # logits, action
_Vector = tuple[Tensor, Tensor, Tensor]  # loc, scale, action


class JointScorer:
    def __init__(self, plain: DistributionScorer, draws: list[_ClosedDraw]) -> None:
        self.plain, self.old_keys = plain, plain.old_keys
        self.networks = tuple(stage for stage in plain.stages if isinstance(stage, nn.Module))
        choices, normals = [], []
        for draw in draws:
            (head,), keys = draw.log_prob_keys, {name: key for key, name in draw.argument_names.items()}
            if draw.form is _Categorical:
                choices.append((head, plain.action_keys[head], keys["logits"]))
            else:
                summed = draw.form is _IndependentNormal
                normals.append((head, plain.action_keys[head], keys["loc"], keys["scale"], summed))
        # torch.compile checks a tuple of constants at once, but a record field by field, at every call.
        self.choices, self.normals = tuple(choices), tuple(normals)

    def score(self, space: Workspace, start: int = 0) -> Scores:
        for module in self.networks[start:]:
            space.run(module)
        choices, normals = self._read_choices(space), self._read_normals(space)
        if choices is not None and normals is not None:
            try:
                return _JointScores(self, space, choices, normals)
            except (IndexError, RuntimeError) as error:
                if not is_out_of_range(error):  # for that, the plain path names the head
                    raise
        return self.score_apart(space)

    def _read_choices(self, space: Workspace) -> list[_Choice] | None:
        found = []
        for _, action_key, logits_key in self.choices:
            logits, action = space.get(logits_key), space.view.tensor(action_key, THE_ACTION)
            if not isinstance(logits, Tensor) or not logits.shape[:-1] == action.shape == space.view.shape:
                return None
            if action.dtype is not torch.long or logits.shape[-1] > _MOST_CLASSES:
                return None
            found.append((logits, action))
        return found

    def _read_normals(self, space: Workspace) -> list[_Vector] | None:
        found = []
        for _, action_key, loc_key, scale_key, _ in self.normals:
            loc, scale = space.get(loc_key), space.get(scale_key)
            action = space.view.tensor(action_key, THE_ACTION)
            if not isinstance(loc, Tensor) or not isinstance(scale, Tensor) or not action.is_floating_point():
                return None
            if not loc.shape == scale.shape == action.shape or loc.shape[:-1] != space.view.shape:
                return None
            found.append((loc, scale, action))
        return found

    def score_apart(self, space: Workspace) -> Scores:
        """Score head by head, after the networks have run."""
        return self.plain.score(space, len(self.networks))


def joint_scorer(plain: Scorer) -> JointScorer | None:
    """The fast path, if all heads have it and none depends on another's action."""
    if not isinstance(plain, DistributionScorer) or plain.head_masks:
        return None
    last = plain.stages[-len(plain.draws) :]
    draws = [stage for stage in last if isinstance(stage, _ClosedDraw) and _is_stackable(stage)]
    return JointScorer(plain, draws) if len(draws) == len(plain.draws) else None


def _is_stackable(draw: _ClosedDraw) -> bool:
    return (
        draw.form in (_Categorical, _Normal, _IndependentNormal)
        and "mask" not in draw.argument_names.values()
    )


class _Choices:
    """Categorical heads of one size, as `[heads, classes, *decisions]`: kernels run along the decisions."""

    def __init__(self, heads: list[_Choice], valid: Selection) -> None:
        self.log_probs = torch.stack([valid._guard(each).movedim(-1, 0) for each, _ in heads]).log_softmax(1)
        actions = torch.stack([valid.blank(action) for _, action in heads])
        self.log_prob = self.log_probs.gather(1, actions.unsqueeze(1)).sum((0, 1))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * finite(self.log_probs)).sum((0, 1))


class _Normals:
    """All normal heads, as one with their features side by side."""

    def __init__(self, heads: list[_Vector], valid: Selection) -> None:
        loc, scale, action = (
            heads[0] if len(heads) == 1 else [torch.cat(each, -1) for each in zip(*heads, strict=True)]
        )
        loc, scale = valid._guard(loc), valid._guard(scale)
        z = (loc - valid.blank(constant(action))) / scale
        self.features, self.log_volume = loc.shape[-1], scale.log().sum(-1)
        self.log_prob = -self.features * HALF_LOG_2PI - self.log_volume.add((z * z).sum(-1), alpha=0.5)

    def entropy(self) -> Tensor:
        return self.log_volume + self.features * (HALF_LOG_2PI + 0.5)


class _JointScores(Scores):
    def __init__(
        self, scorer: JointScorer, space: Workspace, choices: list[_Choice], normals: list[_Vector]
    ) -> None:
        self.scorer, self.space, self.normals = scorer, space, normals
        by_size: dict[int, list[_Choice]] = {}
        for logits, action in choices:
            by_size.setdefault(logits.shape[-1], []).append((logits, action))
        self.stacks: list[_Choices | _Normals] = [_Choices(alike, space.valid) for alike in by_size.values()]
        if normals:
            self.stacks.append(_Normals(normals, space.valid))
        self.log_prob = space.valid.blank(add_up([stack.log_prob for stack in self.stacks]))

    def old_log_prob(self) -> Tensor:
        view, valid = self.space.view, self.space.valid
        outlines = [(head, view.shape, valid) for head, *_ in self.scorer.choices]
        for (head, *_, summed), (loc, *_) in zip(self.scorer.normals, self.normals, strict=True):
            outlines.append((head, view.shape if summed else loc.shape, valid))
        return self.scorer.plain.old_log_prob(view, valid, outlines)

    def entropy(self, ratio: Ratio) -> Tensor:
        return self.space.valid.blank(add_up([stack.entropy() for stack in self.stacks]))

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        return self.scorer.score_apart(self.space).entropies(ratio)

    def exact_kl(self) -> Tensor:
        return self.scorer.score_apart(self.space).exact_kl()
