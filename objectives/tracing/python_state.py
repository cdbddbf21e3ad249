"""Notices a change in the Python objects that a step can reach. A replay would not repeat such a change."""

import gc
import operator
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from objectives.tracing.minibatch import Untraceable

# Their objects are watched, but not their classes and modules, which hold nothing that a step depends on.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "tensordict", "torch", "torchrl", "gymnasium"}
_LIBRARIES |= {"objectives", "objectives_envs"}
_VALUES = (int, float, str)
_MOST_REFERENCES = 200_000
# In bytes. A small array is read at every look, a larger one around a recorded step, and the rest is data.
_SMALL_ARRAY, _LARGEST_ARRAY = 2**15, 2**24


class PythonState:
    """What `step` refers to now: its closure, the globals that it names, and all that those hold."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._holders: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self.storages = set[Any]()  # of the tensors that it reaches
        self._arrays: list[Any] = []  # all that shows its bytes, as a ctypes value or a bytearray does too
        self._streams: list[Any] = []
        seen, waiting, references = dict[int, Any](), [step], 0
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _VALUES) and id(value) not in seen:
                seen[id(value)] = value
                waiting += (inner := self._watch(value))
                if (references := references + len(inner)) > _MOST_REFERENCES:
                    raise Untraceable(
                        f"it can reach over {_MOST_REFERENCES:,} Python objects, too many to watch"
                    )
        self._each = [gc.get_referents(holder) for holder in self._holders]
        self._references, self._checksums = self._read_references(), self._read_arrays()

    def changed(self) -> bool:
        """Whether a variable, an attribute or an item has been set to something else."""
        return not _same(self._read_references(), self._references) or self._read_arrays() != self._checksums

    def streams(self) -> str:
        """The positions of the random generators and iterators, and the content of the larger arrays."""
        positions = [_position(stream) for stream in (random, np.random, *self._streams)]
        return repr(positions + self._read_arrays(_LARGEST_ARRAY))

    def describe_change(self) -> str:
        """Name a thing that has changed, for a message."""
        for holder, before in zip(self._holders, self._each, strict=True):
            if not _same(gc.get_referents(holder), before):
                items = holder.items() if isinstance(holder, dict) else ()
                names = [name for name, value in items if not any(value is old for old in before)]
                kind = type(holder).__name__.replace("cell", "variable")
                return f'the Python value "{names[0]}"' if names else f"a Python {kind}"
        return "a global variable, an array, an iterator, or a random generator other than torch's"

    def _watch(self, value: Any) -> list[Any]:
        """Begin to watch `value`, and return the objects that it leads to."""
        if isinstance(value, FunctionType):
            named = [] if _is_library(value.__globals__.get("__name__")) else _names_in(value.__code__)
            own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            paths = [
                path for name in named for path in (name, f"{value.__globals__.get('__package__')}.{name}")
            ]
            imported = map(sys.modules.get, paths)  # by an import inside the function
            spaces = [value.__globals__, *(vars(m) for m in imported if _is_own_module(m))]
            return own + [each for space in spaces for each in self._watch_globals(space, named, set())]
        if _is_own_module(value):  # Its variables are watched, but only those that are named are followed.
            self._holders.append(vars(value))
        if isinstance(value, ModuleType | CodeType) or (
            isinstance(value, type) and _is_library(value.__module__)
        ):
            return []
        if type(value) is torch.Tensor and value.layout is torch.strided:
            self.storages.add(value.untyped_storage())
        elif _checksum(value, 0) is not None:
            self._arrays.append(value)
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState | Iterator):
            self._streams.append(value)
        if type(value).__dictoffset__ and not isinstance(value, type):
            object.__getattribute__(value, "__dict__")  # Python makes it on demand, which looks like a change
        self._holders.append(value)
        return gc.get_referents(value)

    def _watch_globals(self, namespace: dict[str, Any], names: list[str], seen: set[int]) -> list[Any]:
        """The variables that a function names, also as attributes of the modules among them."""
        seen.add(id(namespace))
        self._globals += [(namespace, name) for name in names if name in namespace]
        found = [namespace[name] for name in names if name in namespace]
        for value in list(found):
            if _is_own_module(value) and id(vars(value)) not in seen:
                found += self._watch_globals(vars(value), names, seen)
        return found

    def _read_references(self) -> list[Any]:
        return gc.get_referents(*self._holders) + [namespace.get(name) for namespace, name in self._globals]

    def _read_arrays(self, most_bytes: int = _SMALL_ARRAY) -> list[int | None]:
        return [_checksum(array, most_bytes) for array in self._arrays]


def _checksum(value: Any, most_bytes: int) -> int | None:
    try:
        with memoryview(value) as memory:
            return zlib.crc32(memory.tobytes()) if memory.nbytes <= most_bytes else 0
    except (TypeError, ValueError, BufferError):  # It shows no bytes.
        return None


def _is_own_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not _is_library(value.__name__)


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before))
        or all(
            a is b or (type(a) is type(b) and type(a) in _VALUES and a == b)
            for a, b in zip(now, before, strict=True)
        )
    )


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return [*code.co_names, *inner]


def _position(stream: Any) -> Any:
    if isinstance(stream, Iterator):
        return (
            object.__repr__(stream),
            operator.length_hint(stream),
            type(stream).__module__ == "itertools" and repr(stream),
        )
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    if hasattr(stream, "get_state"):
        return [part.tobytes() if isinstance(part, np.ndarray) else part for part in stream.get_state()]
    return not isinstance(stream, random.SystemRandom) and hash(stream.getstate())
