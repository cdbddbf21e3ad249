"""Checks an assignment to a built-in part, so that it takes effect or is refused."""

import difflib
import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from torch import Tensor

from objectives._utils.checks import check_choice


class Settings:
    """Refuses a name that nothing reads, and a value that the constructor would refuse.

    A user's subclass may have any attributes. It is held only to `_choices`.
    """

    _choices: ClassVar[Mapping[str, Collection[object]]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._choices:
            check_choice(name, value, self._choices[name])
        if is_built_in(self) and not name.startswith("_"):
            check_name(self, name)
            value = _as_constructed(self, name, value)
        super().__setattr__(name, value)


def is_built_in(part: Any) -> bool:
    return type(part).__module__.startswith("objectives.")


def check_name(part: Any, name: str) -> None:
    """Require an attribute that the part has, or that its constructor or an annotation announces."""
    kind: Any = type(part)
    known = (*_arguments(kind), *_annotated(kind))
    if name.startswith("_") or name in known or hasattr(kind, name) or hasattr(part, name):
        return
    settings = [each for each in _arguments(kind) if hasattr(part, each)]
    alike = difflib.get_close_matches(name, dir(part), n=1, cutoff=0.8)
    hint = f"Did you mean {alike[0]}?" if alike else f"Its settings are {', '.join(settings) or 'none'}."
    raise AttributeError(f"{kind.__name__} has no setting {name!r}, so nothing would read it. {hint}")


def _as_constructed(part: Any, name: str, value: Any) -> Any:
    """The value, checked and spelt by the constructor, which is the one place that knows its range."""
    kind: Any = type(part)
    arguments, held = _arguments(kind), vars(part)
    replaces = any(name in each for each in (held, held.get("_modules", ()), held.get("_buffers", ())))
    if name not in arguments or not replaces or not all(hasattr(part, each) for each in arguments):
        return value
    built = kind(**{each: getattr(part, each) for each in arguments} | {name: value})
    return value if isinstance(value, Tensor) else getattr(built, name)


@functools.cache
def _arguments(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.__init__).parameters)[1:]


@functools.cache
def _annotated(kind: Any) -> tuple[str, ...]:
    return tuple(name for base in kind.__mro__ for name in inspect.get_annotations(base))
