"""The advantage of distillation on the policy's own samples."""

from objectives._utils.checks import Scalar, check_bound
from objectives._utils.keys import Key, as_key
from objectives._utils.numerics import add_up, within
from objectives.advantages.module import BatchModule
from objectives.batch.advice import NO_OLD_LOG_PROB
from objectives.batch.layout import Layout, Tokens
from objectives.batch.view import BatchView


class TeacherAdvantage(BatchModule):
    """The teacher's log-prob of each chosen token less `old_log_prob`. Writes `advantage`, 0 elsewhere.

    Its mean is minus KL(old ‖ teacher), which the preset `distill` then lowers. There is no sum over later
    tokens and no whitening. Both models must have the same vocabulary.

    Args:
        teacher: The key of the teacher's log-probs.
        clamp: How far an advantage may go from 0.
        layout: Where things are.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(
        ...     token_mask=torch.tensor([[False, True, True]]),
        ...     old_log_prob=torch.tensor([[-1.0, -1.0, -1.0]]),
        ...     teacher_log_prob=torch.tensor([[-3.0, -0.5, -9.0]]),
        ...     batch_size=[1],
        ... )
        >>> TeacherAdvantage(clamp=2.0)(batch)["advantage"]
        tensor([[ 0.0000,  0.5000, -2.0000]])
    """

    _takes_packed_rows = True

    def __init__(
        self, *, teacher: Key = "teacher_log_prob", clamp: Scalar | None = None, layout: Layout = Tokens()
    ) -> None:
        super().__init__(layout)
        check_bound("clamp", clamp, above=0)
        self.teacher, self.clamp = as_key("teacher", teacher), clamp
        self._declare()

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return [self.teacher, *self.layout.old_keys()], [self.layout.advantage]

    def _write(self, view: BatchView) -> None:
        advice = f"Score the batch with the teacher first: Rescore(teacher, into={self.teacher!r})."
        teacher = view.log_prob(self.teacher, advice)
        old = add_up([view.log_prob(key, NO_OLD_LOG_PROB) for key in self.layout.old_keys()])
        view.write(self.layout.advantage, view.decisions().blank(within(teacher - old, self.clamp)))
