"""An actor that writes its log-prob itself, or none at all when the batch already holds it."""

from torch import Tensor, nn

from objectives._utils.keys import Key, show_all
from objectives._utils.numerics import add_up, widen
from objectives.batch.layout import Layout, Steps
from objectives.batch.view import NO_OLD_LOG_PROB
from objectives.scoring.modules import keys_in, unchain
from objectives.scoring.scores import Ratio, Scores
from objectives.scoring.workspace import Workspace


class WrittenScorer:
    def __init__(self, actor: nn.Module | None, layout: Layout) -> None:
        if isinstance(layout, Steps) and layout.head_masks:
            raise ValueError("head_masks needs a probabilistic actor, whose heads can be told apart.")
        self.actor = actor
        self.stages = [] if actor is None else unchain(actor)
        self.old_keys = layout._old_keys()
        self.in_keys = [layout.log_prob] if actor is None else keys_in(actor)
        self.parameter_keys: list[Key] = []

    def score(self, space: Workspace, start: int = 0) -> Scores:
        for module in self.stages[start:]:
            space.run(module)
        return _WrittenScores(self, space)


class _WrittenScores(Scores):
    def __init__(self, scorer: WrittenScorer, space: Workspace) -> None:
        self.scorer, self.space, self.heads = scorer, space, []
        self.log_prob = self._live(space.view.layout.log_prob)

    def old_log_prob(self) -> Tensor:
        parts = [self.space.view.log_prob(key, NO_OLD_LOG_PROB) for key in self.scorer.old_keys]
        return self.space.valid.blank(add_up(parts))

    def entropies(self, ratio: Ratio) -> dict[Key, Tensor]:
        key = self.space.view.layout.entropy
        return {key: self._live(key)}

    def exact_kl(self) -> Tensor:
        raise ValueError('estimator="exact" needs a probabilistic actor. With log-probs alone, use "k3".')

    def stored_entries(self) -> dict[Key, Tensor]:
        keys = self.scorer.old_keys
        if len(keys) != 1:
            raise ValueError(f"One log-prob cannot be written to {show_all(keys)}. Name one key.")
        return {self.space.view.layout._places(keys[0])[0]: self.log_prob}

    def _live(self, key: Key) -> Tensor:
        space = self.space
        if self.scorer.actor is None:
            entry = space.view.tensor(key, "With actor=None the batch must hold it, with its graph.")
        else:
            entry = space.output(key, "actor")
        return space.valid.blank(widen(space.view._fit_log_prob(key, entry)))
