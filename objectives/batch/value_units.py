"""Keeps an advantage module and a `ValueTerm` from reading a critic's output in different units.

They know nothing of each other, so a module that has a `ValueNorm` leaves an entry in the batch.
"""

from torch import Tensor

from objectives._utils.keys import Key, show, under_next, with_suffix
from objectives.batch.layout import Layout
from objectives.batch.view import BatchView
from objectives.functional.value_norm import ValueNorm


def record_units(view: BatchView, value: Tensor, norm: ValueNorm | None) -> None:
    """Writes the values in the units of the rewards, if they differ from what the critic gave."""
    key = _record_of(view.layout.state_value)
    if norm is not None:
        view.write(key, value.expand(view.shape).clone())
    elif (place := view.find(key)) is not None:
        view.batch.del_(place)


def unit_keys(layout: Layout, value: Key, norm: ValueNorm | None) -> list[Key]:
    """What `check_units` looks for."""
    return [_record_of(value), *([] if norm is None else [_bootstrap_of(layout, value)])]


def check_units(view: BatchView, value: Key, norm: ValueNorm | None, reader: str) -> None:
    """Refuses targets that were computed from the critic's output in other units than `reader` takes."""
    recorded = view.find(_record_of(value)) is not None
    if recorded and norm is None:
        has, lacks = "The advantage module", reader
    elif norm and norm.marks_batches and not recorded and view.find(_bootstrap_of(view.layout, value)):
        has, lacks = reader, "the advantage module"
    else:
        return
    raise ValueError(
        f"{has} has a ValueNorm and {lacks} has none, so they read {show(value)} in different units. Give "
        f"both the same object, as value_norm=, and keep {show(_record_of(value))} in the batch."
    )


def _record_of(value: Key) -> Key:
    return with_suffix(value, "_in_reward_units")


def _bootstrap_of(layout: Layout, value: Key) -> Key:
    """The entry that shows that the targets come from the critic. Returns alone need no critic."""
    return value if layout.action_keys() is None else under_next(value)
