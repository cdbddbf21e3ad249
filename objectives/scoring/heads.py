"""The log-prob, entropy and KL of one action head.

`Head` asks a distribution object. The classes that most policies use have closed forms here instead. Those
take fewer kernels, never read a tensor on the host, and are right where the object is not.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributions as D
from torch import Tensor
from torch.nn.functional import softplus
from torchrl import modules as rl

from objectives._utils.internals import allowed_indices

_FEW_CLASSES = 16  # kernels are slow along so short a dimension, so it goes first
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_ONE_HOT = (rl.OneHotCategorical, rl.MaskedOneHotCategorical)


class Head:
    """Any distribution. `entropy` and `kl_from` return `None` where it has no closed form."""

    def __init__(self, distribution: D.Distribution) -> None:
        self.distribution = distribution
        self.action_shape = distribution.batch_shape + distribution.event_shape
        if isinstance(distribution, _ONE_HOT):
            self.action_shape = distribution.batch_shape + torch.Size([distribution.num_samples])

    def log_prob(self, action: Tensor) -> Tensor:
        return self.distribution.log_prob(action)

    def entropy(self) -> Tensor | None:
        try:
            return self.distribution.entropy()
        except NotImplementedError:
            return None

    def kl_from(self, old: Any) -> Tensor | None:
        """KL(old ‖ self)."""
        if isinstance(self.distribution, D.Wishart):  # torch's general formula is wrong for a batch of these
            return None
        try:
            return D.kl_divergence(old.distribution, self.distribution)
        except NotImplementedError:
            return None

    def any_action(self, like: Tensor) -> Tensor:
        """An action that the distribution can score, to stand in at a masked step."""
        zeros = torch.zeros_like(like)
        try:
            support = self.distribution.support
        except (NotImplementedError, TypeError):
            return zeros
        return _point_in(support, zeros).detach().to(like.dtype)

    def in_range(self, action: Tensor) -> Tensor:
        """`action`, changed only where a network that embeds it would fail."""
        return action

    def is_continuous(self) -> bool:
        """Whether its draws are known to have fractions."""
        try:
            support = self.distribution.support
            return self.distribution.has_rsample and not getattr(support, "is_discrete", True)
        except (NotImplementedError, TypeError):  # not every class can state its support
            return False


class _ClosedForm(Head):
    def any_action(self, like: Tensor) -> Tensor:
        return like.new_zeros(())


class CategoricalHead(_ClosedForm):
    """A choice among classes."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        if mask is not None:
            logits = torch.where(mask, logits, -torch.inf)
        self.action_shape, self.classes = logits.shape[:-1], logits.shape[-1]
        self._dim = 0 if self.classes < _FEW_CLASSES and logits.ndim == 2 else -1
        self._log_probs = (logits if self._dim else logits.t()).log_softmax(self._dim)

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs.movedim(self._dim, -1)

    def log_prob(self, action: Tensor) -> Tensor:
        index = action if action.dtype is torch.long else action.long()
        return self._log_probs.gather(self._dim, index.unsqueeze(self._dim)).squeeze(self._dim)

    def entropy(self) -> Tensor:
        log_probs = _finite(self._log_probs)
        return -(log_probs.exp() * log_probs).sum(self._dim)

    def kl_from(self, old: Any) -> Tensor:
        gap = _finite(old.log_probs) - _finite(self.log_probs)
        return (old.log_probs.exp() * gap).sum(-1)

    def in_range(self, action: Tensor) -> Tensor:
        return action.clamp(0, self.classes - 1)

    def is_continuous(self) -> bool:
        return False


class OneHotHead(CategoricalHead):
    """A choice that is stored as a one-hot vector."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(logits, mask)
        self.action_shape = logits.shape

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob((action.byte() if action.dtype is torch.bool else action).argmax(-1))

    def in_range(self, action: Tensor) -> Tensor:
        return action


class ListedHead(_ClosedForm):
    """A choice among the classes that `indices` lists. It has a logit for each place in that list."""

    def __init__(self, logits: Tensor, indices: Tensor, action_shape: torch.Size) -> None:
        self.places, self.indices, self.action_shape = CategoricalHead(logits), indices, action_shape

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = action if action.shape == self.places.action_shape else action.long().argmax(-1)
        listed = (self.indices == chosen.unsqueeze(-1)).byte()
        return self.places.log_prob(listed.argmax(-1)).masked_fill(listed.sum(-1) == 0, -torch.inf)

    def entropy(self) -> Tensor:
        return self.places.entropy()

    def kl_from(self, old: Any) -> Tensor:
        return self.places.kl_from(old.places)

    def is_continuous(self) -> bool:
        return False


class NormalHead(_ClosedForm):
    """A normal distribution. Its last `event_dims` dimensions make up one action."""

    def __init__(self, loc: Tensor, scale: Tensor, event_dims: int = 0) -> None:
        if loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        self.loc, self.scale, self.action_shape = loc, scale, loc.shape
        self._dims = tuple(range(-event_dims, 0))
        self.log_scale, self.features = self._sum(scale.log()), loc.shape[loc.ndim - event_dims :].numel()

    def log_prob(self, action: Tensor) -> Tensor:
        z = (self.loc - action) / self.scale
        return torch.rsub(self.log_scale.add(self._sum(z * z), alpha=0.5), -self.features * _HALF_LOG_2PI)

    def entropy(self) -> Tensor:
        return self.log_scale + self.features * (_HALF_LOG_2PI + 0.5)

    def kl_from(self, old: Any) -> Tensor:
        second_moment = (old.scale / self.scale) ** 2 + ((old.loc - self.loc) / self.scale) ** 2
        return self.log_scale - old.log_scale + 0.5 * self._sum(second_moment - 1)

    def is_continuous(self) -> bool:
        return True

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(self._dims) if self._dims else x


class TanhNormalHead(NormalHead):
    """A normal distribution that is squashed into bounds. Its KL is that of the plain normals."""

    def __init__(
        self, loc: Tensor, scale: Tensor, low: Any = -1.0, high: Any = 1.0, event_dims: int = 1
    ) -> None:
        super().__init__(loc, scale, event_dims)
        low, high = (x.to(loc.device, non_blocking=True) if isinstance(x, Tensor) else x for x in (low, high))
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.log_radius = self.radius.log() if isinstance(self.radius, Tensor) else math.log(self.radius)

    def log_prob(self, action: Tensor) -> Tensor:
        before = self._unsquashed(action)
        return super().log_prob(before) - self._sum(_log_tanh_slope(before) + self.log_radius)

    def entropy(self) -> Tensor:
        # A fixed grid in place of random draws, so that padding and splits cannot change the estimate.
        z = torch.linspace(-6, 6, 41, dtype=self.loc.dtype, device=self.loc.device)
        slopes = _log_tanh_slope(self.loc.unsqueeze(-1) + self.scale.unsqueeze(-1) * z)
        return super().entropy() + self._sum((slopes * (-0.5 * z * z).softmax(0)).sum(-1) + self.log_radius)

    def rounding_error(self, action: Tensor) -> Tensor:
        """How far the log-prob of the draw can be from that of the stored action. Infinite at a bound."""
        rounding = 1e-6 * (1 + abs(self.centre) / self.radius)
        room = 1 - 2 * rounding - ((action - self.centre) / self.radius).abs()
        shift = rounding / room.clamp_min(0)  # of the draw before the tanh
        return self._sum(shift * (2 + ((self._unsquashed(action) - self.loc).abs() + shift) / self.scale**2))

    def _unsquashed(self, action: Tensor) -> Tensor:
        unit = (action - self.centre) / self.radius
        edge = 1 - torch.finfo(unit.dtype).resolution  # where TorchRL stops inverting
        return unit.clamp(-edge, edge).atanh()


# For each distribution class: its closed form, the tensors that this needs, and the options that it takes.
_CLOSED_FORMS: dict[Any, tuple[Callable[..., Head], set[str], set[str]]] = {
    D.Categorical: (CategoricalHead, {"logits"}, set()),
    rl.MaskedCategorical: (CategoricalHead, {"logits", "mask"}, set()),
    D.OneHotCategorical: (OneHotHead, {"logits"}, set()),
    rl.OneHotCategorical: (OneHotHead, {"logits"}, set()),
    rl.MaskedOneHotCategorical: (OneHotHead, {"logits", "mask"}, set()),
    D.Normal: (NormalHead, {"loc", "scale"}, set()),
    rl.IndependentNormal: (functools.partial(NormalHead, event_dims=1), {"loc", "scale"}, set()),
    rl.TanhNormal: (TanhNormalHead, {"loc", "scale"}, {"low", "high"}),
}
_DEFAULTS = {"tanh_loc": False, "upscale": 5.0, "safe_tanh": True, "event_dims": None, "validate_args": None}


def closed_form(kind: Any, tensors: Iterable[str], options: Mapping[str, Any]) -> Any:
    """The `Head` for exactly this class and these arguments, or `None`: a subclass may mean another thing."""
    known = isinstance(kind, type) and _CLOSED_FORMS.get(kind)
    return known[0] if known and known[1] == {*tensors} and known[2].issuperset(options) else None


def without_defaults(kind: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options that make a difference, so that spelling a default out changes nothing."""
    if not (options and isinstance(kind, type) and kind in _CLOSED_FORMS):
        return options
    return {
        name: value
        for name, value in options.items()
        if name not in _DEFAULTS or isinstance(value, Tensor) or value != _DEFAULTS[name]
    }


def head_of(distribution: Any) -> Head:
    """The head of a distribution that has been built."""
    kind = type(distribution)
    if isinstance(distribution, rl.TanhNormal) and _inherits(
        kind, rl.TanhNormal, "log_prob", "update", "entropy"
    ):
        parameters = (distribution.loc, distribution.scale, distribution.low, distribution.high)
        return TanhNormalHead(*parameters, len(distribution.event_shape))
    if kind in (rl.MaskedCategorical, rl.MaskedOneHotCategorical):
        if (indices := allowed_indices(distribution)) is not None:
            return ListedHead(distribution.logits, indices, Head(distribution).action_shape)
        return (OneHotHead if kind in _ONE_HOT else CategoricalHead)(distribution.logits)
    if isinstance(distribution, (rl.Delta, rl.TanhDelta)):
        raise ValueError(
            f"The actor's {kind.__name__} always gives the same action, so it has no log-prob to learn from. "
            "Use a distribution that explores, such as TanhNormal."
        )
    return Head(distribution)


def _inherits(kind: type, base: type, *methods: str) -> bool:
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in methods)


def _point_in(support: Any, zeros: Tensor) -> Tensor:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is D.constraints.one_hot:
        return torch.cat([zeros[..., :1] + 1, zeros[..., 1:]], -1)
    if isinstance(support, D.constraints.multinomial):
        return zeros
    if support is D.constraints.simplex:
        return zeros + 1 / zeros.shape[-1]
    if support in (D.constraints.positive_definite, D.constraints.corr_cholesky):
        return zeros + torch.eye(zeros.shape[-1], device=zeros.device)
    low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if low is None or high is None:
        return zeros + (low + 1 if low is not None else high - 1 if high is not None else 0)
    return zeros + (low if support.is_discrete else (low + high) / 2)


def _finite(log_probs: Tensor) -> Tensor:
    """A forbidden action's log 0 is multiplied by 0, so any finite number may stand for it."""
    return torch.threshold(log_probs, -1e20, -1e20)


def _log_tanh_slope(x: Tensor) -> Tensor:
    return 2 * (math.log(2) - x - softplus(-2 * x))
