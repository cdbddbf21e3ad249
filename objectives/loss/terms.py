"""Holds a loss's terms by name, and checks that they and its filters fit together."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from objectives._utils.checks import check_part
from objectives._utils.internals import children
from objectives.terms import Term


class _Holder(nn.Module):
    """Lets a `ModuleDict` hold a term that is not a module."""

    def __init__(self, term: Term) -> None:
        super().__init__()
        self.term = term


class Terms(nn.ModuleDict):
    """A loss's terms, in order. They are held by name, so adding one does not move another's weights."""

    def __init__(self, terms: Any) -> None:
        super().__init__()
        if not isinstance(terms, Mapping | nn.ModuleDict):
            listed = checked_parts("terms", terms, "PolicyTerm(Clip(0.2))")
            check_together(list(listed))
            terms = {term.name: term for term in listed}
        self.update(terms)

    def __setitem__(self, key: str, term: Any) -> None:
        check_part("A term", term, "a part such as EntropyTerm(0.01)")
        check_together([*(other for name, other in self.items() if name != key), term])
        children(self)[key] = term if isinstance(term, nn.Module) else _Holder(term)

    def __getitem__(self, key: str) -> Any:
        held = children(self)[key]
        return held.term if isinstance(held, _Holder) else held

    def values(self) -> Any:
        return [held.term if type(held) is _Holder else held for held in children(self).values()]

    def items(self) -> Any:
        return list(zip(self, self.values(), strict=True))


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
