"""A head that asks its distribution object."""

from typing import Any

import torch
import torch.distributions as D
from torch import Tensor
from torchrl import modules as rl
from torchrl.modules.distributions.utils import has_analytic_entropy, has_analytic_kl


class Head:
    """Any distribution. `entropy` and `kl_from` are `None` without a closed form."""

    def __init__(self, distribution: D.Distribution) -> None:
        self.distribution = distribution
        self.action_shape = distribution.batch_shape + distribution.event_shape
        if isinstance(distribution, (rl.OneHotCategorical, rl.MaskedOneHotCategorical)):
            self.action_shape = distribution.batch_shape + torch.Size([distribution.num_samples])

    def log_prob(self, action: Tensor) -> Tensor:
        return self.distribution.log_prob(action)

    def entropy(self) -> Tensor | None:
        return self.distribution.entropy() if has_analytic_entropy(self.distribution) else None

    def kl_from(self, old: Any) -> Tensor | None:
        """KL(old ‖ self)."""
        known = has_analytic_kl(old.distribution, self.distribution)
        return D.kl_divergence(old.distribution, self.distribution) if known else None

    def in_range(self, action: Tensor) -> Tensor:
        """`action`, changed only where a network that embeds it would fail."""
        return action

    def is_continuous(self) -> bool:
        """Whether its draws are known to have fractions."""
        try:
            return self.distribution.has_rsample and not getattr(
                self.distribution.support, "is_discrete", True
            )
        except (NotImplementedError, TypeError):  # not every class can state its support
            return False
