"""What a metric is, and sums."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from objectives.batch.selection import Selection

KINDS: "dict[str, type[Metric]]" = {}
"""Every kind of metric, by the name under which an output carries its statistics."""


@dataclass
class Metric:
    """Values to report, without gradient.

    Attributes:
        values: One per decision.
        over: What to summarise them over, if not the valid decisions.
    """

    kind: ClassVar[str]
    values: Tensor
    over: Selection | None = None

    def __init_subclass__(cls) -> None:
        cls.kind = f"{cls.__module__}.{cls.__qualname__}"
        KINDS[cls.kind] = cls

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        """The one statistic of a metric that is not a `Mean`."""
        return values

    @staticmethod
    def combine(parts: Tensor) -> Tensor:
        """The statistics of a whole batch from those of its parts, which are the rows of `parts`."""
        return parts.sum(0)

    @staticmethod
    def result(stats: list) -> Tensor:
        return stats[0]


class Sum(Metric):
    """The sum. Of booleans, a count.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> def surrogate(step):
        ...     return o.Surrogate(step.log_prob, metrics={"mine": o.Sum(step.advantage)})
        >>> batch = TensorDict(log_prob=[0.0, 0.0], advantage=[1.0, 3.0], batch_size=[2])
        >>> o.Objective(None, terms=[o.PolicyTerm(surrogate)])(batch)["mine"]
        tensor(4.)
    """

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return valid.sum(values)


@dataclass
class Nothing(Sum):
    """A count that is known to be 0."""

    values: Any = 0

    def measure(self, values: Tensor, valid: Selection) -> Tensor:
        return values
