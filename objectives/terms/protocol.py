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

    Examples:
        >>> import torch, objectives as o
        >>> nll = torch.tensor([1.0, 3.0])
        >>> out = o.TermOutput(nll, {"worst": o.Max(nll)}, coef=0.1)
    """

    loss: Tensor
    metrics: dict[str, Metric] = field(default_factory=dict)
    coef: Scalar = 1.0


class Term(Protocol):
    """A part of the loss. One that is an `nn.Module` becomes a submodule, with its parameters and state.

    Attributes:
        name: The term is reported as `loss_<name>`. The other attributes are optional.
        reads: A method from the layout to the stored keys that the term reads, for the loss's `in_keys`.
        reads_distributions: True if it calls `exact_kl`, so that `in_keys` has the stored distributions.
        reports: The names of its metrics, for the loss's `out_keys`.
        on_policy: True if the detached live log-prob is to stand for the old one, in every term.
        critic: Its value network. The first one is the loss's `critic_network`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> class Likelihood:
        ...     name = "likelihood"
        ...
        ...     def __call__(self, step):
        ...         return o.TermOutput(-step.log_prob)
        >>> batch = TensorDict(log_prob=[-1.0, -3.0], batch_size=[2])
        >>> o.Objective(None, terms=[Likelihood()])(batch)["loss_likelihood"]
        tensor(2.)
    """

    name: str

    def __call__(self, step: Decisions) -> TermOutput:
        """The term's value at each decision."""
