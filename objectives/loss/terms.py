"""The container of a loss's terms."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from objectives._utils.checks import check_part
from objectives._utils.internals import children
from objectives.loss.parts import check_together, checked_parts
from objectives.terms import Term


class _Holder(nn.Module):
    """Stands in for a term that is no module."""

    def __init__(self, term: Term) -> None:
        super().__init__()
        self.term = term


class Terms(nn.ModuleDict):
    """A loss's terms in order, by name, so that a `state_dict` does not depend on which others there are."""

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
