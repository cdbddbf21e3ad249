"""Entropies and KLs of distribution objects. Where TorchRL draws samples, the same ones are drawn."""

from typing import Any

import torch.distributions as D
from torch import Tensor
from torchrl.modules.distributions.utils import has_analytic_entropy, has_analytic_kl, sample_and_log_prob

from objectives._utils.keys import Key, as_key, join, path, with_suffix
from objectives._utils.numerics import add_up
from objectives.compat.torchrl.actors import heads_of
from objectives.compat.torchrl.masks import sum_to_shape
from objectives.scoring.heads import head_of


def of_head(dist: Any, samples: int) -> Tensor:
    exact = head_of(dist).entropy() if _has_closed_form(dist) else None
    if exact is None and dist.has_rsample:
        return -sample_and_log_prob(dist, (samples,), reparameterize=True)[1].mean(0)
    return _drawn(dist, samples) if exact is None else exact


def by_head(heads: dict[Key, Any], samples: int) -> dict[Key, Tensor]:
    """Return each head's entropy under TorchRL's key. If one head has no `rsample`, it samples them all."""
    if all(head.has_rsample or _has_closed_form(head) for head in heads.values()):
        return {with_suffix(key, "_entropy"): of_head(head, samples) for key, head in heads.items()}
    return {with_suffix(key, "_log_prob"): _drawn(head, samples) for key, head in heads.items()}


def action_key(key: Key) -> Key:
    """Return the action that either of those keys stands for."""
    *parents, last = path(as_key("A head of entropy_coeff", key))
    return join(tuple(parents), last.removesuffix("_entropy").removesuffix("_log_prob"))


def divergence(old: Any, live: Any, samples: int, shape: tuple[int, ...]) -> Tensor:
    """Compute KL(old ‖ live)."""
    if isinstance(live, D.Independent) and (joined := len(live.event_shape) - len(old.event_shape)):
        old = D.Independent(old, joined)
    if has_analytic_kl(old, live):
        return D.kl_divergence(old, live)
    gaps = []
    for then, now in zip(heads_of(old, "").values(), heads_of(live, "").values(), strict=True):
        action, log_prob = sample_and_log_prob(then, (samples,))
        gaps.append(sum_to_shape("kl", (log_prob - now.log_prob(action)).mean(0), shape))
    return add_up(gaps)


def _has_closed_form(dist: Any) -> bool:
    base = dist.base_dist if isinstance(dist, D.Independent) else dist
    is_stub = getattr(type(base), "entropy", None) is D.ExponentialFamily.entropy  # as Poisson's, it raises
    return not is_stub and has_analytic_entropy(dist)


def _drawn(dist: Any, samples: int) -> Tensor:
    """TorchRL's estimate has a gradient of 0 on average. Give it the exact one, or the score function's."""
    exact, (_, log_prob) = head_of(dist).entropy(), sample_and_log_prob(dist, (samples,))
    fixed = log_prob.detach()
    slope = -(fixed * log_prob).mean(0) if exact is None else exact
    return slope - slope.detach() - fixed.mean(0)
