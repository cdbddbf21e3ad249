"""What a term is."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from objectives._utils.checks import Scalar
from objectives.batch.metrics import Metric
from objectives.scoring.decisions import Decisions


@dataclass
class TermOutput:
    """What a term gives back.

    Attributes:
        loss: One number per decision.
        metrics: What to report, by name.
        coef: `coef * loss` is minimised. The reduction applies it, which is cheaper than a product here.
    """

    loss: Tensor
    metrics: dict[str, Metric] = field(default_factory=dict)
    coef: Scalar = 1.0


class Term(Protocol):
    """A part of the loss. One that is an `nn.Module` becomes a submodule, with its parameters and state.

    A term may also have `reads(layout)` and `reports`, which feed the loss's `in_keys` and `out_keys`.

    Attributes:
        name: The term is reported as `loss_<name>`.
    """

    name: str

    def __call__(self, step: Decisions) -> TermOutput:
        """The term's value at each decision."""
