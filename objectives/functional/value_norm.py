"""Running statistics of a critic's targets."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from objectives._utils.checks import check_number
from objectives._utils.devices import moved_not_cast, precise
from objectives._utils.distributed import Group, sum_over
from objectives._utils.numerics import align, same_but_for_ones, widen
from objectives._utils.settings import Settings


class ValueNorm(Settings, nn.Module):
    """Lets a critic learn (target - mean) / std, whatever the size of the rewards (Yu et al., 2022).

    Give the same object to `ValueTerm` and to the advantage module, as `value_norm=`. The critic's output,
    `state_value`, is then normalised. `value_target` and `advantage` stay in the units of the
    rewards. Before the first `update` the mean is 0 and the std 1.

    Args:
        beta: The decay of the statistics at each update. With `None`, every target weighs the same.
        eps: The smallest variance to divide by.

    Examples:
        >>> norm = ValueNorm()
        >>> norm.update(torch.tensor([100.0, 300.0, 7.0]), torch.tensor([True, True, False]))
        >>> norm.normalize(torch.tensor([400.0])), norm.denormalize(torch.tensor([-1.0]))
        (tensor([2.]), tensor([100.]))
    """

    weight: Tensor
    mean: Tensor
    variance: Tensor
    marks_batches: bool  # whether every batch whose advantages used it shows that

    def __init__(self, beta: float | None = 0.99999, *, eps: float = 1e-5) -> None:
        super().__init__()
        if beta is not None:
            check_number("beta", beta, high=1)
        check_number("eps", eps, above=0)
        self.beta, self.eps = beta, eps
        self.marks_batches = True
        for name, value in (("weight", 0.0), ("mean", 0.0), ("variance", 1.0)):
            self.register_buffer(name, precise(value))

    @property
    def std(self) -> Tensor:
        """The square root of the variance, or of `eps` if that is larger."""
        return self.variance.clamp_min(self.eps).sqrt()

    def normalize(self, values: Tensor) -> Tensor:
        """(values - mean) / std."""
        return (widen(values) - self.mean) / self.std

    def denormalize(self, values: Tensor) -> Tensor:
        """values · std + mean."""
        return widen(values) * self.std + self.mean

    @torch.no_grad()
    def update(self, targets: Tensor, mask: Tensor | None = None, *, process_group: Group = None) -> None:
        """Learn from the targets where `mask` is true. Call it once per rollout; nothing else changes it.

        Args:
            process_group: The ranks whose targets are pooled, so that their statistics stay equal.
        """
        valid = targets if mask is None else targets[_fitted(mask, targets)]
        valid = precise(valid, self.mean.device)
        count, total = sum_over(torch.stack([valid.new_tensor(valid.numel()), valid.sum()]), process_group)
        if not total.isfinite():
            raise ValueError("The targets hold a NaN or an infinity. If that is padding, pass its mask.")
        if count == 0:
            return
        mean = total / count
        variance = sum_over((valid - mean).square().sum(), process_group) / count
        added, kept = (count, 1.0) if self.beta is None else (1.0, self.beta)
        share = added / self.weight.mul_(kept).add_(added)
        self.variance.lerp_(variance, share).add_(share * (1 - share) * (mean - self.mean).square())
        self.mean.lerp_(mean, share)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, eps={self.eps}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda statistic: moved_not_cast(statistic, fn))


def in_reward_units(value: Tensor, value_norm: ValueNorm | None) -> Tensor:
    """Convert a critic's output to the units of the rewards."""
    return value if value_norm is None else value_norm.denormalize(value)


def check_value_norm(value_norm: object) -> None:
    if value_norm is not None and not isinstance(value_norm, ValueNorm):
        raise ValueError(f"value_norm must be a ValueNorm() or None, got {value_norm!r}.")


def _fitted(mask: Tensor, targets: Tensor) -> Tensor:
    mask = align(mask.bool(), targets)
    if same_but_for_ones(mask.shape, targets.shape):
        return mask.reshape(targets.shape)
    if mask.ndim != targets.ndim or any(
        m not in (1, t) for m, t in zip(mask.shape, targets.shape, strict=True)
    ):
        raise ValueError(f"The mask has shape {list(mask.shape)}, which does not fit {list(targets.shape)}.")
    return mask.expand_as(targets)
