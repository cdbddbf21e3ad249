"""Nested keys: how they are spelt, shown and changed."""

import difflib
from collections.abc import Iterable

import torch
from tensordict import TensorDictBase, unravel_key

Key = str | tuple[str, ...]


def as_key(name: str, key: object) -> Key:
    """The one spelling of a key: a string, or a flat tuple of two or more."""
    try:
        flat = unravel_key(key)
    except (RuntimeError, TypeError):
        flat = None
    if not flat:
        raise ValueError(f"{name} must be a key (a string or a tuple of strings), got {key!r}.")
    return flat


def path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def join(*keys: Key) -> Key:
    names: tuple[str, ...] = ()
    for key in keys:
        names += path(key)
    return names[0] if len(names) == 1 else names


def with_suffix(key: Key, suffix: str) -> Key:
    return key + suffix if isinstance(key, str) else join(key[:-1], key[-1] + suffix)


def under_next(key: Key) -> Key:
    return key if path(key)[0] == "next" else join("next", key)


def overlap(a: Key, b: Key) -> bool:
    """Whether the keys are the same, or one lies under the other."""
    a, b = path(a), path(b)
    return a[: len(b)] == b[: len(a)]


def show(key: Key) -> str:
    return f'"{key}"' if isinstance(key, str) else "(" + ", ".join(map(show, key)) + ")"


def show_all(keys: Iterable[Key], most: int = 30) -> str:
    shown = [show(key) for key in keys]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "nothing"


def missing(keys: Iterable[Key], batch: TensorDictBase, advice: str) -> KeyError:
    """The error for an entry that is under none of `keys`."""
    wanted, found = [show(key) for key in keys], leaf_keys(batch)
    alike = []
    if not torch.compiler.is_compiling():  # it cannot trace difflib, and would report that instead
        alike = difflib.get_close_matches(wanted[-1], list(map(show, found)), n=1, cutoff=0.8)
    guess = f" Did you mean {alike[0]}?" if alike else ""
    return KeyError(
        f"{' or '.join(wanted)} is not in the batch. {advice} The batch has {show_all(found)}.{guess}"
    )


def ragged(key: Key) -> ValueError:
    """The error for a jagged tensor, or a lazy stack of rows that differ in length."""
    return ValueError(
        f"{show(key)} has rows of different lengths. Pad them: objectives.pad(batch), which also writes the "
        "attention mask. For the output of TorchRL's LLM wrappers, use objectives.lm.from_torchrl."
    )


def leaf_keys(batch: TensorDictBase) -> list[Key]:
    return sorted(batch.keys(True, True), key=path)
