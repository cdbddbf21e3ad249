"""Distillation from a teacher's likeliest tokens."""

from typing import ClassVar

import torch
from torch import Tensor

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key, as_key, show
from objectives.batch.layout import Layout
from objectives.batch.metrics import Mean
from objectives.scoring.decisions import Decisions
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput

_IMPOSSIBLE = -100.0  # stands for a log-prob of -inf
_SMALLEST_TAIL = 1e-7  # below this, 1 less a float32 sum is rounding error


class DistillTerm(NamedTerm):
    """A divergence between the student's P and the teacher's Q at the teacher's K likeliest tokens.

    Reports it unscaled as `distill`, and as `teacher_mass` how much of Q those tokens hold.
    A log-prob of -inf counts as -100, and a tail as 1e-7 at least, so that the result is finite.

    Args:
        coef: The coefficient.
        divergence: `"forward"` is KL(Q ‖ P), `"reverse"` is KL(P ‖ Q), and `"jsd"` is
            β·KL(Q ‖ M) + (1 - β)·KL(P ‖ M) with M = β·Q + (1 - β)·P.
        beta: β, strictly between 0 and 1.
        tail: Whether all other tokens count as one more. If not, P and Q are each divided by their sum,
            and nothing keeps the student's mass on the K tokens.
        teacher: The stored log-probs under the softmax over all tokens, `[B, T, K]`.
        student: The live ones at the same tokens, which a `TokenScorer` writes.
        name: In place of `"distill"`. The metrics are then `<name>_distill` and `<name>_teacher_mass`.

    Examples:
        >>> from tensordict import TensorDict
        >>> from objectives import Objective, Tokens
        >>> batch = TensorDict(
        ...     token_mask=torch.tensor([[True]]),
        ...     teacher_topk_log_prob=torch.tensor([[[0.5, 0.3]]]).log(),
        ...     topk_log_prob=torch.tensor([[[0.2, 0.3]]]).log(),
        ...     batch_size=[1],
        ... )
        >>> Objective(None, terms=[DistillTerm()], layout=Tokens())(batch)["total"]
        tensor(0.2749)
    """

    name = "distill"
    _metrics = ("distill", "teacher_mass")
    _choices: ClassVar = {"divergence": ("forward", "reverse", "jsd")}

    def __init__(
        self,
        coef: Scalar = 1.0,
        *,
        divergence: str = "forward",
        beta: Scalar = 0.5,
        tail: bool = True,
        teacher: Key = "teacher_topk_log_prob",
        student: Key = "topk_log_prob",
        name: str = "distill",
    ) -> None:
        super().__init__(name)
        check_number("The distillation coefficient", coef)
        check_number("beta", beta, high=1)
        if beta in (0, 1):
            raise ValueError(f'At beta={beta} the JSD is 0. Use divergence="forward" or "reverse" instead.')
        self.coef, self.divergence, self.beta, self.tail = coef, divergence, beta, tail
        self.teacher, self.student = as_key("teacher", teacher), as_key("student", student)

    def reads(self, layout: Layout) -> list[Key]:
        return [self.teacher, self.student]

    def forward(self, step: Decisions) -> TermOutput:
        teacher, student = step.read_vector(self.teacher), step.live(self.student)
        if teacher.shape != student.shape or teacher.shape[:-1] != step.valid.shape:
            raise ValueError(
                f"{show(self.teacher)} has shape {list(teacher.shape)} and {show(self.student)} "
                f"{list(student.shape)}. Both must be {list(step.valid.shape)} and then the same K tokens."
            )
        if teacher.shape[-1] == 1 and not self.tail:
            raise ValueError(
                "With tail=False and one token, P and Q are both 1. Keep the tail, or more tokens."
            )
        divergence = self._divergence(self._completed(student), self._completed(teacher))
        metrics = self._labelled({"distill": Mean(divergence), "teacher_mass": Mean(teacher.exp().sum(-1))})
        return TermOutput(divergence, metrics, self.coef)

    def _completed(self, log_probs: Tensor) -> Tensor:
        """Log-probs whose probabilities add up to 1."""
        log_probs = log_probs.masked_fill(log_probs == -torch.inf, _IMPOSSIBLE)
        mass = log_probs.logsumexp(-1, keepdim=True)
        if not self.tail:
            return log_probs - mass
        return torch.cat([log_probs, (-mass.clamp_max(-_SMALLEST_TAIL).expm1()).log()], -1)

    def _divergence(self, p: Tensor, q: Tensor) -> Tensor:
        if self.divergence != "jsd":
            return _kl(q, p) if self.divergence == "forward" else _kl(p, q)
        beta = p.new_zeros(()) + self.beta
        mixture = torch.logaddexp(q + beta.log(), p + (-beta).log1p())
        return beta * _kl(q, mixture) + (1 - beta) * _kl(p, mixture)


def _kl(a: Tensor, b: Tensor) -> Tensor:
    return (a.exp() * (a - b)).sum(-1)
