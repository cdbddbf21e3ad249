"""Holding a user's terms and filters to their protocols."""

from collections.abc import Iterable
from typing import Any

from objectives._utils.checks import check_part
from objectives.terms import Term


def checked_parts(name: str, parts: Any, example: str) -> tuple[Any, ...]:
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise ValueError(f"{name} must be a list, such as [{example}], got a {type(parts).__name__}.")
    parts = tuple(parts)
    for part in parts:
        check_part(f"Each of {name}", part, f"a part such as {example}")
    return parts


def checked_filters(filters: Any) -> tuple[Any, ...]:
    return checked_parts("filters", filters, 'Drop("mask_sample")')


def check_together(terms: list[Term]) -> None:
    if not terms:
        raise ValueError("terms is empty. Give at least one, such as PolicyTerm(Clip(0.2)).")
    names = [getattr(term, "name", None) for term in terms]
    for term, name in zip(terms, names, strict=True):
        if not isinstance(name, str):
            kind = type(term).__name__
            raise ValueError(f"{kind} is not a term: it has no name. A surrogate goes into PolicyTerm(...).")
        if names.count(name) > 1:
            raise ValueError(f'Two terms would both write "loss_{name}". Give one another name, with name=.')
    if len({term.on_policy for term in terms if hasattr(term, "on_policy")}) > 1:
        raise ValueError(
            'ratio="on_policy" holds for the whole loss. Give it to every PolicyTerm, or to none.'
        )
