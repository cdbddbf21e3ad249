"""The exact KL to a reference policy, from the distributions that `Rescore` stored.

A teacher need not be built like its student. So each head is stored under its action's key and its family's
name, with the parameters that the family has after all options and masks.
"""

from typing import Any

import torch
import torch.distributions as D
from torch import Tensor

from objectives._utils.internals import assert_on_device
from objectives._utils.keys import Key, join, missing, show, with_suffix
from objectives._utils.numerics import align, constant
from objectives.batch.view import BatchView
from objectives.functional.kl import k3
from objectives.scoring.heads import CategoricalHead, Head, ListedHead, NormalHead, TanhNormalHead
from objectives.scoring.stored_actions import ScoredHead

_CLOSED_FORMS = {"Categorical": CategoricalHead, "Normal": NormalHead, "TanhNormal": NormalHead}
_SUPPORT = ("centre", "radius", "indices")  # the closed forms hold only where both policies agree on these
_WITH_KL: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((D.Bernoulli, D.Categorical, D.ContinuousBernoulli, D.Geometric), ("logits",)),
    **dict.fromkeys((D.Cauchy, D.Gumbel, D.Laplace, D.LogNormal, D.Normal), ("loc", "scale")),
    **dict.fromkeys((D.Exponential, D.Poisson), ("rate",)),
    D.Beta: ("concentration1", "concentration0"),
    D.Dirichlet: ("concentration",),
    D.Gamma: ("concentration", "rate"),
    D.LowRankMultivariateNormal: ("loc", "cov_factor", "cov_diag"),
    D.MultivariateNormal: ("loc", "scale_tril"),
}
_OTHER = "Other"
_NOT_STORED = 'An exact KL needs the distributions of the reference: Rescore(frozen, into="ref_log_prob").'
_INSTEAD = 'Build both alike, or use KLTerm(KL(coef, estimator="k3"), weighted=True).'


def parameters_key(log_prob: Key) -> Key:
    """Where the distributions are that belong to a stored log-prob."""
    return with_suffix(log_prob, "_params")


def stored_distributions(heads: list[ScoredHead], root: Key) -> dict[Key, Tensor]:
    found = {}
    for head in heads:
        family, parameters = _described(head)
        found.update({join(root, head.place, family, name): x.clone() for name, x in parameters.items()})
    return found


def reference_kl(head: ScoredHead, view: BatchView) -> tuple[Tensor, bool]:
    """KL(live ‖ reference) of one head, and whether it is exact."""
    family, live = _described(head)
    stored = _stored(head, view, family, live)
    if family == _OTHER:
        return k3(head.per_decision(stored["log_prob"] - live["log_prob"])), False
    reference, now = (_built(family, parameters) for parameters in (stored, live))
    exact: Any = reference.kl_from(now)
    return head.per_decision(exact), True


def _described(scored: ScoredHead) -> tuple[str, dict[str, Tensor]]:
    """The name of a head's family, and its parameters at each decision."""
    head = scored.head
    if isinstance(head, CategoricalHead):
        return "Categorical", {"logits": head.log_probs}
    if isinstance(head, ListedHead):
        logits = head.places.log_probs
        return "Categorical", {"logits": logits, "indices": head.indices.expand(logits.shape)}
    if isinstance(head, TanhNormalHead):
        bounds = {name: torch.zeros_like(head.loc) + getattr(head, name) for name in ("centre", "radius")}
        return "TanhNormal", {"loc": head.loc, "scale": head.scale, **bounds}
    if isinstance(head, NormalHead):
        return "Normal", {"loc": head.loc, "scale": head.scale}
    inner = head.distribution
    while isinstance(inner, D.Independent):
        inner = inner.base_dist
    kind = D.Categorical if isinstance(inner, (D.Categorical, D.OneHotCategorical)) else type(inner)
    if kind not in _WITH_KL:
        return _OTHER, {"log_prob": scored.log_prob}
    return kind.__name__, {name: getattr(inner, name) for name in _WITH_KL[kind]}


def _stored(head: ScoredHead, view: BatchView, family: str, live: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reference's parameters. The live ones stand in at the excluded decisions."""
    root = parameters_key(view.layout.ref_log_prob)
    key = join(view.find(root) or root, head.place)
    families = view.batch.get(key, None)
    if families is None:
        raise missing([key], view.batch, _NOT_STORED)
    stored = {name: entry for (_, name), entry in families.items(True, True)}
    theirs, ours = _shown(next(iter(families.keys())), stored), _shown(family, live)
    if theirs != ours:
        raise ValueError(
            f"An exact KL needs two distributions of one kind, but {show(head.place)} is {theirs} in the "
            f"reference and {ours} in the actor. {_INSTEAD}"
        )
    for name, now in live.items():
        then = constant(stored[name]) if now.is_floating_point() else stored[name]
        stored[name] = torch.where(align(head.active.dense(now.device), now), then, now.detach())
        if name in _SUPPORT:
            fault = f"The reference's {show(head.place)} has other bounds or indices. {_INSTEAD}"
            same = torch.isclose(stored[name], now.to(stored[name].dtype), atol=1e-6, equal_nan=True)
            assert_on_device(same.all(), ValueError(fault))
    return stored


def _shown(family: str, parameters: dict[str, Tensor]) -> str:
    return f"{family}({', '.join(f'{name} {list(parameters[name].shape)}' for name in sorted(parameters))})"


def _built(family: str, parameters: dict[str, Tensor]) -> Head:
    parameters = {name: x for name, x in parameters.items() if name not in _SUPPORT}
    if family in _CLOSED_FORMS:
        return _CLOSED_FORMS[family](**parameters)
    return Head(getattr(D, family)(**parameters, validate_args=False))
