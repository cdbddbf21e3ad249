"""Holding a user's terms and filters to their protocols, when a loss is built and when it is called."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from objectives._utils.checks import check_part
from objectives._utils.numerics import widen
from objectives.filters import Filter
from objectives.terms import Term


def _checked_parts(name: str, parts: Any, example: str) -> tuple[Any, ...]:
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise ValueError(f"{name} must be a list, such as [{example}], got a {type(parts).__name__}.")
    parts = tuple(parts)
    for part in parts:
        check_part(f"Each of {name}", part, f"a part such as {example}")
    return parts


def checked_filters(filters: Sequence[Filter]) -> tuple[Filter, ...]:
    return _checked_parts("filters", filters, 'Drop("mask_sample")')


def checked_terms(terms: Sequence[Term]) -> tuple[Term, ...]:
    checked = _checked_parts("terms", terms, "PolicyTerm(Clip(0.2))")
    if not checked:
        raise ValueError("terms is empty. Give at least one, such as PolicyTerm(Clip(0.2)).")
    names = [getattr(term, "name", None) for term in checked]
    for term, name in zip(checked, names, strict=True):
        if not isinstance(name, str):
            kind = type(term).__name__
            raise ValueError(f"{kind} is not a term: it has no name. A surrogate goes into PolicyTerm(...).")
        if names.count(name) > 1:
            raise ValueError(f'Two terms would both write "loss_{name}". Give one another name.')
    return checked


def per_decision(term: Term, out: Any, shape: torch.Size) -> Tensor:
    loss = getattr(out, "loss", None)
    if not isinstance(loss, Tensor) or loss.shape != shape:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(out).__name__}"
        raise ValueError(
            f'The term "{term.name}" gave {found}, but must give TermOutput(loss) with one number per '
            f"decision, {list(shape)}. Terms never reduce."
        )
    return widen(loss)
