"""What a term sees: the decisions of one batch, with everything excluded already blanked."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from objectives._utils.keys import Key, show
from objectives._utils.numerics import add_up, clamp_log_ratio, widen
from objectives.batch.advice import NO_ACTOR
from objectives.batch.layout import Keys
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.scoring.actor_parts import may_write
from objectives.scoring.log_probs import Scorer, Scores
from objectives.scoring.modules import output_key, read_by, unchain
from objectives.scoring.workspace import Workspace

NO_CRITIC = "With critic=None the batch must hold the live value, with its graph."


class Decisions:
    """The inputs of a term. Every tensor has one number per decision, and is 0 where that is excluded.

    Nothing is read or run until a term asks for it, and then only once for all terms.

    Attributes:
        layout: The loss's layout, whose keys `read` takes.
        view: The batch, and `valid` the decisions that count, as a filter sees them.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(log_prob=[0.0, 5.0], collector={"mask": [True, False]}, batch_size=[2])
        >>> o.ppo(None, None).decisions(batch).log_prob
        tensor([0., 0.])
    """

    def __init__(
        self, view: BatchView, valid: Selection, scorer: Scorer, trunk: Sequence[nn.Module], on_policy: bool
    ) -> None:
        self.layout = view.layout
        self.view, self.valid, self._scorer, self._trunk = view, valid, scorer, trunk
        self._on_policy = on_policy
        self._spaces: list[Workspace] = []  # after each of the trunk's modules
        self._scored: Scores | None = None
        self._known: dict[str, Tensor] = {}
        self._faults: list[Exception | None] | None = None
        self._runs: list[tuple[nn.Module, Workspace]] = []

    @property
    def scores(self) -> Scores:
        """The actor's scores head by head, for tools. Its attributes may change between releases."""
        if self._scored is None:
            self._scored = self._scorer.score(self._after(len(self._trunk)), len(self._trunk))
        return self._scored

    @property
    def has_old_log_prob(self) -> bool:
        """Whether there is an old log-prob to compare with."""
        return self._on_policy or any(map(self.view.find, self._scorer.old_keys))

    @property
    def has_ratio(self) -> bool:
        """Whether `ratio` can be used: there is an old log-prob, and no layer such as dropout spoils it."""
        return self.has_old_log_prob and self._fault() is None

    @property
    def log_prob(self) -> Tensor:
        """The live log-prob of the stored action, summed over heads and features."""
        return self.scores.log_prob

    @property
    def old_log_prob(self) -> Tensor:
        """The same before the update: a constant."""
        self._require_ratio()
        return self._old_log_prob()

    @property
    def log_ratio(self) -> Tensor:
        """Live less old, clamped to ±20."""
        self._require_ratio()
        return self._log_ratio()

    @property
    def ratio(self) -> Tensor:
        """`exp(log_ratio)`; so 1, not 0, where a decision is excluded."""
        self._require_ratio()
        return self._ratio()

    def measured_log_ratio(self) -> Tensor:
        """`log_ratio` for a metric: without gradient, and not refused under dropout."""
        return self._log_ratio().detach()

    def read(self, key: Key) -> Tensor:
        """A stored entry, per decision or per sample, as a constant."""
        return self.valid.blank(self.view.number(key))

    def read_log_prob(self, key: Key) -> Tensor:
        """A stored log-prob, which must be per decision, as a constant."""
        return self.valid.blank(self.view.log_prob(key))

    def read_vector(self, key: Key) -> Tensor:
        """A stored entry with trailing dimensions, `[*decisions, ...]`, as a constant. Integers stay so."""
        return self._vector(self.view.find(key) or key, self.view.tensor(key).detach())

    def live(self, key: Key, through: nn.Module | None = None) -> Tensor:
        """The same for an entry that the actor writes in this call, with its gradient.

        Args:
            key: The entry, such as a trunk's features. Without an actor, the batch holds it.
            through: A TensorDict module that is run on top of what the actor wrote, and writes `key`.
        """
        if through is None and not self._scorer.stages:
            return self._vector(self.view.find(key) or key, self.view.tensor(key, NO_ACTOR))
        space, role = (self.scores.space, "actor") if through is None else (self._run(through), "module")
        return self._vector(output_key(space.outputs, self.view, key, role), space.output(key, role))

    def entropy(self) -> Tensor:
        """The live entropy, summed over heads."""
        return add_up(list(self.entropies().values()))

    def entropies(self) -> dict[Key, Tensor]:
        """The live entropy of each head, by action key."""
        return self.scores.entropies(self._ratio)

    def exact_kl(self) -> Tensor:
        """KL(old ‖ live) from the stored distribution parameters, summed over heads."""
        self._require_ratio()
        return torch.zeros_like(self.log_prob) if self._on_policy else self.scores.exact_kl()

    def reference_kl(self) -> Tensor:
        """KL(live ‖ reference) from the distributions that `Rescore` stored, summed over heads."""
        return self.scores.reference_kl(lambda: self.ratio)

    def log_prob_of(self, action: Keys, where: Selection | None = None) -> Tensor:
        """The live log-prob of another stored action, at the valid decisions or at those of `where`."""
        space = self._after(len(self._trunk))
        space.valid = where or self.valid
        return self._scorer.score(space, len(self._trunk), action).log_prob

    def value(self, critic: nn.Module | None, key: Key | None = None) -> Tensor:
        """What `critic` now writes under `key`, by default `state_value`. It sees what the actor wrote.

        With `None` the actor writes the value, or else the batch holds it.
        """
        if critic is not None:
            return self.valid.blank(self._run(critic).value(key))
        key = key or self.layout.state_value
        if self._scorer.stages and any(
            place in self.scores.space.outputs for place in self.layout.places(key)
        ):
            return self.valid.blank(self.scores.space.value(key))
        value = self.view.tensor(key, NO_CRITIC)
        has_policy = self._scorer.stages or self.view.find(self.layout.log_prob)
        if torch.is_grad_enabled() and not value.requires_grad and has_policy and self.log_prob.requires_grad:
            raise ValueError(f"{show(key)} has no gradient, so no critic would be trained. {NO_CRITIC}")
        return self.valid.blank(widen(self.view.fit(key, value)))

    def sequence_mean(self, x: Tensor) -> Tensor:
        """The mean of `x` over the valid decisions of each sequence, repeated along it."""
        return self.valid.sequence_mean(x).expand(self.valid.shape)

    def sequence_sum(self, x: Tensor) -> Tensor:
        """The same for the sum."""
        return self.valid.sequence_sum(x).expand(self.valid.shape)

    def _fault(self) -> Exception | None:
        if self._faults is None:
            self._faults = [None if self._on_policy else self._scorer.random_layer_fault()]
        return self._faults[0]

    def _require_ratio(self) -> None:
        if (fault := self._fault()) is not None:
            raise fault

    def _old_log_prob(self) -> Tensor:
        if "old" not in self._known:
            scores = self.scores
            self._known["old"] = scores.log_prob.detach() if self._on_policy else scores.old_log_prob()
        return self._known["old"]

    def _log_ratio(self) -> Tensor:
        if "log_ratio" not in self._known:
            self._known["log_ratio"] = clamp_log_ratio(self.log_prob - self._old_log_prob())
        return self._known["log_ratio"]

    def _ratio(self) -> Tensor:
        if "ratio" not in self._known:
            self._known["ratio"] = self._log_ratio().exp()
        return self._known["ratio"]

    def _vector(self, place: Key, entry: Tensor) -> Tensor:
        entry = self.view.fit_vector(place, entry)
        return self.valid.blank(widen(entry) if entry.is_floating_point() else entry)

    def _after(self, count: int) -> Workspace:
        """A copy of the batch after the trunk's first modules."""
        while len(self._spaces) < count:
            space = self._after(len(self._spaces))
            space.run(self._trunk[len(self._spaces)])
            self._spaces.append(space)
        return self._spaces[count - 1].fork() if count else Workspace(self.view, self.valid)

    def _run(self, network: nn.Module) -> Workspace:
        """Run a network on top of the actor, once, and without the modules that both begin with."""
        for known, space in self._runs:
            if known is network:
                return space
        modules, shared = unchain(network), 0
        while shared < min(len(modules), len(self._trunk)) and modules[shared] is self._trunk[shared]:
            shared += 1
        rest, later = modules[shared:], self._scorer.stages[shared:]
        if self._scored is not None or may_write(later, read_by(rest)):
            space = self.scores.space.above(self._after(shared) if shared else None)
        else:
            space = self._after(shared)
        for module in rest:
            space.run(module)
        self._runs.append((network, space))
        return space
