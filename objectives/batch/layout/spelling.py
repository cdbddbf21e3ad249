"""Giving a layout its keys: their one spelling, the defaults, and TorchRL's names for them."""

import dataclasses
from typing import Any

from objectives._utils.keys import Key, as_key, under_next

DEFAULT: Any = "<default>"
_IF_PRESENT: dict[str, Key] = {
    "mask": ("collector", "mask"),
    "weight": "priority_weight",
    "traj_ids": ("collector", "traj_ids"),
}
RESULTS = ("reward", "done", "terminated")
_MAY_BE_OFF = ("attention_mask", "position_ids", "episode_id")
_LISTS = ("mask", "action", "old_log_prob")
_TORCHRL_NAMES = {"value": "state_value", "sample_log_prob": "old_log_prob", "priority_weight": "weight"}


def settle(layout: Any) -> None:
    """Check and spell each key of a new layout, and note the optional ones that nobody named."""
    for entry in dataclasses.fields(layout):
        name, value = entry.name, getattr(layout, entry.name)
        if name in ("_if_present", "_or_at_root", "head_masks"):
            continue
        if value == DEFAULT:
            value = _IF_PRESENT[name]
            object.__setattr__(layout, "_if_present", (*layout._if_present, value))
        elif isinstance(value, list) and name in _LISTS:
            value = [as_key(name, key) for key in value]
        elif value is not None or not (entry.default is None or name in (*_IF_PRESENT, *_MAY_BE_OFF)):
            value = as_key(name, value)
        object.__setattr__(layout, name, value)


def renamed(layout: Any, keys: dict[str, Any]) -> Any:
    defaults: dict[str, Any] = {
        entry.name: entry.default for entry in dataclasses.fields(layout) if entry.repr
    }
    changes: dict[str, Any] = {}
    for given, key in keys.items():
        name = _TORCHRL_NAMES.get(given, given)
        if name not in defaults and name in ("action", "done", "terminated"):
            continue  # PPOTrainer sets these on any loss
        if name not in defaults:
            raise ValueError(f"set_keys got {given}=, which is not a key. Use {', '.join(defaults)}.")
        if (
            key is None and name not in (*_IF_PRESENT, "position_ids", "episode_id")
        ) or key == name == "action":
            key = defaults[name]
        elif name in RESULTS:
            key = under_next(as_key(name, key))
        changes[name] = key
    named = [_IF_PRESENT[name] for name in changes if name in _IF_PRESENT]
    unnamed = tuple(key for key in layout._if_present if key not in named)
    return dataclasses.replace(layout, _if_present=unnamed, **changes)
