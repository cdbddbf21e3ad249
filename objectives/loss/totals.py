"""The denominators that the parts of a batch share."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Totals:
    """The denominators of a whole batch, as `Objective.count` gives them.

    Attributes:
        decisions: How many decisions are trained on.
        sequences: How many sequences have such a decision.
        world_size: How many ranks will average their gradients.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> o.grpo(None).count(TensorDict(token_mask=[[1, 1], [0, 0]], batch_size=[2]))
        Totals(decisions=tensor(2), sequences=tensor(1), world_size=1)
    """

    decisions: Tensor
    sequences: Tensor
    world_size: int = 1
