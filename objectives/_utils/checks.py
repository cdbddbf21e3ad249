"""Checks of options, made when a part is built."""

import math
from collections.abc import Collection
from numbers import Real

from torch import Tensor

from objectives._utils.numerics import Range, sides
from objectives._utils.numerics import Scalar as Scalar


class BatchFault(ValueError):
    """A refusal that `audit` reports as a finding of the kind `check`."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(message)
        self.check = check

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.check, str(self))


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, choices))}.")


def check_number(
    name: str, value: object, *, above: float | None = None, low: float = 0.0, high: float = math.inf
) -> None:
    """Require a finite number in `[low, high]`, and strictly over `above` when that is given."""
    if isinstance(value, Tensor):
        if value.ndim != 0 or value.requires_grad:
            found = f"shape {list(value.shape)}" if value.ndim else "requires_grad=True"
            raise ValueError(
                f"{name} must be a number or a constant 0-dim tensor, got a tensor with {found}."
            )
        if value.device.type != "cpu":  # reading it would make the device wait
            return
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {value}. A bound is lifted with None.")
    if above is not None and number <= above:
        raise ValueError(f"{name} must be greater than {above:g}, got {value}.")
    if not low <= number <= high:
        wanted = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {wanted}, got {value}.")


def check_bound(name: str, value: object, *, above: float | None = None) -> None:
    if value is not None:
        check_number(name, value, above=above)


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, got {value!r}.")


def check_range(name: str, value: Range) -> None:
    if isinstance(value, tuple | list) and len(value) != 2:
        raise ValueError(f"{name} must be one distance or a pair (below, above), got {value!r}.")
    for side in sides(value):
        check_bound(name, side)


def check_type(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise wrong_type(name, value, example)


def check_part(name: str, value: object, example: str) -> None:
    """Require an object that can be called, and catch a class that was never instantiated."""
    if isinstance(value, type) or not callable(value):
        raise wrong_type(name, value, example)


def wrong_type(name: str, value: object, example: str) -> ValueError:
    return ValueError(f"{name} must be {example}, got {describe(value)}.")


def describe(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__} itself (call it: {value.__name__}(...))"
    if isinstance(value, str | Real | None):
        return repr(value)
    return "a list" if isinstance(value, list) else f"a {type(value).__name__}"
