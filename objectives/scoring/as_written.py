"""An actor that writes its log-prob itself, or none at all when the batch already holds it."""

from torch import Tensor, nn

from objectives._utils.keys import Key, show_all
from objectives._utils.numerics import add_up, widen
from objectives.batch.advice import NO_ACTOR, NO_OLD_LOG_PROB
from objectives.batch.layout import Layout
from objectives.scoring.modules import read_by
from objectives.scoring.scores import Ratio, ScoredHead
from objectives.scoring.workspace import Workspace


class WrittenScorer:
    def __init__(self, networks: list[nn.Module], layout: Layout) -> None:
        if layout.head_flags():
            raise ValueError("head_masks needs a probabilistic actor, whose heads can be told apart.")
        self.stages = self.trunk = networks
        self.layout = layout
        self.old_keys = layout.old_keys()
        self.parameter_keys: list[Key] = []

    @property
    def in_keys(self) -> list[Key]:
        return read_by(self.stages) if self.stages else [self.layout.log_prob]

    def score(self, space: Workspace, start: int = 0) -> "WrittenScores":
        for module in self.stages[start:]:
            space.run(module)
        return WrittenScores(self, space)


class WrittenScores:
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
        raise ValueError('estimator="exact" needs a probabilistic actor. With log-probs alone, use "k3".')

    def stored_entries(self) -> dict[Key, Tensor]:
        keys = self.scorer.old_keys
        if len(keys) != 1:
            raise ValueError(f"One log-prob cannot be written to {show_all(keys)}. Name one key.")
        return {self.space.view.layout.places(keys[0])[0]: self.log_prob}

    def _live(self, key: Key) -> Tensor:
        space = self.space
        entry = space.output(key, "actor") if self.scorer.stages else space.view.tensor(key, NO_ACTOR)
        return space.valid.blank(widen(space.view.fit_log_prob(key, entry)))
