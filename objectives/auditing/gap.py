"""The difference between live log-probs and stored ones, which each suspected cause tries to explain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from objectives._utils.keys import Key, show
from objectives.auditing.probe import Probe
from objectives.scoring.log_probs import Scores
from objectives.scoring.stored_actions import ScoredHead

TOLERANCE = 1e-3
"""The largest log-ratio that float32 rounding in two different forward passes is allowed to explain."""
ENGINE_NOISE = 0.04
"""The root mean square log-ratio of tokens that two engines' kernels and caches are allowed to explain."""


@dataclass
class Gap:
    """The stored log-probs of one head, or the joint ones, beside the live ones.

    Attributes:
        key: Where they are stored.
        index: The head's place in the scores, or `None` for the joint log-prob.
    """

    probe: Probe
    key: Key
    stored: Tensor
    index: int | None

    @property
    def head(self) -> ScoredHead | None:
        heads = self.probe.scores.heads
        return heads[self.index] if self.index is not None else heads[0] if len(heads) == 1 else None

    @property
    def mask(self) -> Tensor:
        return self.probe.mask if self.head is None else self.head.active.dense(self.stored.device)

    @property
    def live(self) -> Tensor:
        return self.of(self.probe.scores)

    @property
    def off(self) -> Tensor:
        return self.differs(self.live)

    @property
    def values(self) -> Tensor:
        """The log-ratios of the valid decisions."""
        return (self.live - self.stored)[self.mask]

    def of(self, scores: Scores) -> Tensor:
        if self.index is None:
            return scores.log_prob
        return scores.heads[self.index].per_decision(scores.heads[self.index].log_prob)

    def differs(self, log_prob: Tensor) -> Tensor:
        return ~torch.isclose(log_prob, self.stored.to(log_prob.dtype), rtol=1e-5, atol=TOLERANCE) & self.mask

    def size(self, a: Tensor, b: Tensor | None = None, where: Tensor | None = None) -> float:
        """The root mean square of `a - b`; by default `b` is what is stored."""
        difference = a - (self.stored if b is None else b)
        return difference[self.mask if where is None else where].square().mean().sqrt().item()

    def is_closed_by(self, log_prob: Tensor, where: Tensor | None = None) -> bool:
        """Whether an experiment that gave `log_prob` took nearly all of the gap away."""
        before = self.size(self.live, where=where)
        noise = min(ENGINE_NOISE, before / 2) if self.probe.layout.decision == "token" else 0.0
        return self.size(log_prob, where=where) < max(0.05 * before, noise)

    def __str__(self) -> str:
        name = (
            show(self.key) if self.head is None else f"The head {show(self.head.key)}, by {show(self.key)},"
        )
        worst = self.values[self.values.abs().argmax()].clamp(-80, 80).exp().item()
        where = self.probe.where(self.off)
        return f"{name} has a first ratio other than 1 at {where}; the worst ratio is {worst:.4g}."
