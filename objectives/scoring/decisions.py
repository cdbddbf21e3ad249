"""What a term sees: the decisions of one batch, with everything excluded already blanked."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from objectives._utils.keys import Key
from objectives._utils.numerics import clamp_log_ratio
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.scoring.joint import JointScorer
from objectives.scoring.modules import unchain
from objectives.scoring.scorers import Scorer
from objectives.scoring.scores import Scores
from objectives.scoring.workspace import Workspace


class Decisions:
    """The inputs of a term. Every tensor has one number per decision, and is 0 where that is excluded.

    Nothing is read or run until a term asks for it, and then only once for all terms.

    Attributes:
        layout: The loss's layout, whose keys `read` takes.
    """

    def __init__(
        self,
        view: BatchView,
        valid: Selection,
        scorer: Scorer | JointScorer,
        trunk: Sequence[nn.Module],
        on_policy: bool,
    ) -> None:
        self.layout = view.layout
        self._view = view
        self._valid = valid
        self._scorer = scorer
        self._trunk = trunk
        self._on_policy = on_policy
        self._after_trunk: Workspace | None = None
        self._scored: Scores | None = None
        self._known: dict[str, Tensor] = {}
        self._values: list[tuple[nn.Module, Tensor]] = []

    @property
    def log_prob(self) -> Tensor:
        """The live log-prob of the stored action, summed over heads and features."""
        return self._scores().log_prob

    @property
    def old_log_prob(self) -> Tensor:
        """The same before the update: a constant."""
        if "old" not in self._known:
            scores = self._scores()
            self._known["old"] = scores.log_prob.detach() if self._on_policy else scores.old_log_prob()
        return self._known["old"]

    @property
    def log_ratio(self) -> Tensor:
        """Live less old, clamped to ±20."""
        if "log_ratio" not in self._known:
            self._known["log_ratio"] = clamp_log_ratio(self.log_prob - self.old_log_prob)
        return self._known["log_ratio"]

    @property
    def ratio(self) -> Tensor:
        """`exp(log_ratio)`; so 1, not 0, where a decision is excluded."""
        if "ratio" not in self._known:
            self._known["ratio"] = self.log_ratio.exp()
        return self._known["ratio"]

    def read(self, key: Key) -> Tensor:
        """A stored entry, per decision or per sample, as a constant."""
        return self._valid.blank(self._view.number(key))

    def read_log_prob(self, key: Key) -> Tensor:
        """A stored log-prob, which must be per decision, as a constant."""
        return self._valid.blank(self._view.log_prob(key))

    def entropy(self) -> Tensor:
        """The live entropy, summed over heads."""
        return self._scores().entropy(lambda: self.ratio)

    def entropies(self) -> dict[Key, Tensor]:
        """The live entropy of each head, by action key."""
        return self._scores().entropies(lambda: self.ratio)

    def exact_kl(self) -> Tensor:
        """KL(old ‖ live) from the stored distribution parameters, summed over heads."""
        return torch.zeros_like(self.log_prob) if self._on_policy else self._scores().exact_kl()

    def value(self, critic: nn.Module) -> Tensor:
        """The live output of `critic`. A trunk that it shares with the actor runs once."""
        for known, value in self._values:
            if known is critic:
                return value
        self._values.append((critic, self._run_critic(critic)))
        return self._values[-1][1]

    def sequence_mean(self, x: Tensor) -> Tensor:
        """The mean of `x` over the valid decisions of each sequence, repeated along it."""
        return self._valid.sequence_mean(x).expand(self._valid.shape)

    def sequence_sum(self, x: Tensor) -> Tensor:
        """The same for the sum."""
        return self._valid.sequence_sum(x).expand(self._valid.shape)

    def _run_critic(self, critic: nn.Module) -> Tensor:
        modules = unchain(critic) if self._trunk else [critic]
        shares = len(modules) >= len(self._trunk) and all(
            a is b for a, b in zip(modules, self._trunk, strict=False)
        )
        space = self._workspace() if shares else Workspace(self._view, self._valid)
        for module in modules[len(self._trunk) if shares else 0 :]:
            space.run(module)
        return self._valid.blank(space.value())

    def _has_old_log_prob(self) -> bool:
        return self._on_policy or any(self._view.find(key) is not None for key in self._scorer.old_keys)

    def _scores(self) -> Scores:
        if self._scored is None:
            self._scored = self._scorer.score(self._workspace(), len(self._trunk))
        return self._scored

    def _workspace(self) -> Workspace:
        if not self._trunk:
            return Workspace(self._view, self._valid)
        if self._after_trunk is None:
            self._after_trunk = Workspace(self._view, self._valid)
            for module in self._trunk:
                self._after_trunk.run(module)
        return self._after_trunk.fork()
