"""One action head's log-prob, entropy and KL.

`Head` asks the distribution object. The classes that most policies use have closed forms here instead,
which take fewer kernels and never read a tensor on the host; the tests hold them to the objects' results.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributions as D
from torch import Tensor
from torch.nn.functional import softplus
from torchrl import modules as rl
from torchrl.modules.distributions.utils import has_analytic_entropy, has_analytic_kl

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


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


class _Categorical(Head):
    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        if mask is not None:
            logits = torch.where(mask, logits, -torch.inf)
        self.log_probs = logits.log_softmax(-1)
        self.action_shape = logits.shape[:-1]

    def log_prob(self, action: Tensor) -> Tensor:
        index = action if action.dtype is torch.long else action.long()
        return self.log_probs.gather(-1, index.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * finite(self.log_probs)).sum(-1)

    def kl_from(self, old: Any) -> Tensor:
        gap = finite(old.log_probs) - finite(self.log_probs)
        return (old.log_probs.exp() * gap).sum(-1)

    def in_range(self, action: Tensor) -> Tensor:
        return action.clamp(0, self.log_probs.shape[-1] - 1)

    def is_continuous(self) -> bool:
        return False


class _OneHot(_Categorical):
    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(logits, mask)
        self.action_shape = logits.shape

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob((action.byte() if action.dtype is torch.bool else action).argmax(-1))

    def in_range(self, action: Tensor) -> Tensor:
        return action


class _Normal(Head):
    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        if loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        self.loc, self.scale = loc, scale
        self.log_normaliser = scale.log() + HALF_LOG_2PI
        self.action_shape = self.loc.shape

    def log_prob(self, action: Tensor) -> Tensor:
        z = (self.loc - action) / self.scale
        return torch.addcmul(self.log_normaliser, z, z, value=0.5).neg()

    def entropy(self) -> Tensor:
        return self.log_normaliser + 0.5

    def kl_from(self, old: Any) -> Tensor:
        second_moment = (old.scale / self.scale) ** 2 + ((old.loc - self.loc) / self.scale) ** 2
        return self.log_normaliser - old.log_normaliser + 0.5 * (second_moment - 1)

    def is_continuous(self) -> bool:
        return True


class _IndependentNormal(_Normal):
    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action).sum(-1)


class _TanhNormal(_IndependentNormal):
    """The KL is the plain normals', since both are squashed alike."""

    def __init__(self, loc: Tensor, scale: Tensor, low: Any = -1.0, high: Any = 1.0) -> None:
        super().__init__(loc, scale)
        low, high = (x.to(loc.device, non_blocking=True) if isinstance(x, Tensor) else x for x in (low, high))
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.log_radius = self.radius.log() if isinstance(self.radius, Tensor) else math.log(self.radius)

    def log_prob(self, action: Tensor) -> Tensor:
        unit = (action - self.centre) / self.radius
        edge = 1 - torch.finfo(unit.dtype).resolution  # where TorchRL stops inverting
        before = unit.clamp(-edge, edge).atanh()
        return super().log_prob(before) - (_log_tanh_slope(before) + self.log_radius).sum(-1)

    def entropy(self) -> Tensor:
        # A fixed grid in place of random draws, so that padding and splits cannot change the estimate.
        z = torch.linspace(-6, 6, 41, dtype=self.loc.dtype, device=self.loc.device)
        slopes = _log_tanh_slope(self.loc.unsqueeze(-1) + self.scale.unsqueeze(-1) * z)
        return super().entropy() + (slopes * (-0.5 * z * z).softmax(0)).sum(-1) + self.log_radius


def finite(log_probs: Tensor) -> Tensor:
    """A forbidden action's log 0 is multiplied by 0, so any finite number may stand for it."""
    return torch.threshold(log_probs, -1e20, -1e20)


def _log_tanh_slope(x: Tensor) -> Tensor:
    return 2 * (math.log(2) - x - softplus(-2 * x))


# distribution class: (closed form, the tensors that it needs, the options that it understands)
_CLOSED_FORMS: dict[Any, tuple[Callable[..., Head], tuple[str, ...], tuple[str, ...]]] = {
    D.Categorical: (_Categorical, ("logits",), ()),
    rl.MaskedCategorical: (_Categorical, ("logits", "mask"), ()),
    D.OneHotCategorical: (_OneHot, ("logits",), ()),
    rl.OneHotCategorical: (_OneHot, ("logits",), ()),
    rl.MaskedOneHotCategorical: (_OneHot, ("logits", "mask"), ()),
    D.Normal: (_Normal, ("loc", "scale"), ()),
    rl.IndependentNormal: (_IndependentNormal, ("loc", "scale"), ()),
    rl.TanhNormal: (_TanhNormal, ("loc", "scale"), ("low", "high")),
}


def closed_form(distribution_class: Any, tensors: Iterable[str], options: Iterable[str]) -> Any:
    """The `Head` for exactly this class and these arguments, or `None`: a subclass may mean another thing."""
    if not isinstance(distribution_class, type) or distribution_class not in _CLOSED_FORMS:
        return None
    form, needed, known = _CLOSED_FORMS[distribution_class]
    return form if set(tensors) == set(needed) and set(options) <= set(known) else None
