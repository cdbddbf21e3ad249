"""What the adapters for other trainers share: checks that nothing is lost, and sums without denominators."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from objectives._utils.checks import check_type
from objectives._utils.keys import Key, show
from objectives._utils.numerics import sides
from objectives.batch.layout import Layout
from objectives.filters import Drop
from objectives.functional.kl import KL
from objectives.loss.objective import Objective
from objectives.loss.reduction import Totals
from objectives.terms import PolicyTerm, Term


def check_objective(objective: Objective, trainer: str, layout: type[Layout]) -> None:
    """Require a loss that runs no network, since the trainer does that."""
    check_type("objective", objective, Objective, "an Objective, such as dapo(None)")
    check_type("The objective's layout", objective.layout, layout, f"{layout.__name__}()")
    if objective.actor_network is not None:
        raise ValueError(f"The objective has an actor, but {trainer} runs the model. Give None as the actor.")
    for name, weight in objective.named_parameters():
        if weight.requires_grad:
            raise ValueError(
                f'The objective has the parameter "{name}", but {trainer} trains only its model.'
            )


def check_no_filters(objective: Objective, trainer: str) -> None:
    for part in objective.filters:
        if not isinstance(part, Drop) or part.required:
            raise ValueError(
                f"The objective has the filter {part}, but {trainer} has already counted what the loss "
                "divides by. Mask those samples in the trainer, or give them a weight of 0 with correction=."
            )


def check_not_adaptive(module: torch.nn.Module, trainer: str) -> None:
    if any(isinstance(part, KL) and part.adapt is not None for part in module.modules()):
        raise ValueError(
            f"A KL has adapt=, but {trainer} would never update it. Give it a fixed coefficient."
        )


def check_not_read(module: Any, trainer: str, advice: Mapping[Key, str]) -> None:
    """Refuse a module that needs an entry which the trainer does not pass on."""
    for key in filter(advice.__contains__, module.in_keys):
        raise ValueError(
            f"{trainer} does not pass {show(key)} to this {type(module).__name__}. {advice[key]}"
        )


def check_kept(name: str, value: Any, found: Iterable[Any], *, default: Any = None) -> None:
    """Refuse a setting that the user has changed, if the parts that take its place all have other values."""
    found = [each.item() if isinstance(each, torch.Tensor) else each for each in found]
    if value not in (None, default) and found and not any(is_same(value, each) for each in found):
        raise ValueError(f"{name}={value} would be lost, since our part has {found[0]}. Give both one value.")


def is_same(value: Any, other: Any) -> bool:
    other = math.inf if other is None else other
    is_number = all(isinstance(each, int | float | torch.Tensor) for each in (value, other))
    return math.isclose(value, other, rel_tol=1e-6) if is_number else value == other


def terms_of(objective: Objective, kind: type) -> list[Any]:
    return [term for term in objective.terms.values() if isinstance(term, kind)]


def clip_bounds(objective: Objective, side: int) -> list[Any]:
    """The lower (0) or upper (1) bounds of the surrogates that clip the ratio."""
    surrogates = [term.surrogate for term in terms_of(objective, PolicyTerm)]
    return [sides(each.eps)[side] for each in surrogates if hasattr(each, "eps")]


def summed(terms: Sequence[Term], layout: Layout, batch: TensorDictBase, *, row_means: bool) -> Any:
    """The output with each term summed over the tokens, or over the rows' means. The trainer divides it."""
    one = torch.ones((), device=batch.device or batch["log_prob"].device)
    loss = Objective(None, terms=terms, layout=layout, reduction="sequence_mean" if row_means else "mean")
    return loss(batch, Totals(one, one))
