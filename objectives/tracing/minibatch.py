"""A minibatch as a replay sees it: some tensors, and a signature that holds all else about it."""

from collections.abc import Hashable
from typing import Any

from tensordict import TensorDict
from torch import Tensor


class Untraceable(Exception):
    """A replay cannot stand in for the step. The message completes the words "because ..."."""


def read_minibatch(minibatch: Any) -> tuple[Hashable, dict[tuple[str, ...], Tensor]]:
    """Return the signature, and the tensors by key. Minibatches with one signature share a recording."""
    signature: list[Hashable] = []
    entries: dict[tuple[str, ...], Tensor] = {}
    addresses, storages = dict[int, int](), dict[Any, int]()

    def visit(key: tuple[str, ...], entry: Any) -> None:
        if type(entry) is Tensor and not (entry.is_sparse or entry.is_nested):
            # A recording cannot tell two entries apart where they show the same memory.
            first_at_address = addresses.setdefault(entry.data_ptr(), len(entries))
            first_in_storage = storages.setdefault(entry.untyped_storage(), len(entries))
            signature.append((key, entry.shape, entry.stride(), entry.dtype, entry.device))
            signature.append((entry.requires_grad, first_at_address, first_in_storage))
            entries[key] = entry
        elif type(entry) is TensorDict:
            signature.append((key, entry.batch_size))
            for name, inner in entry.items():
                visit((*key, name), inner)
        else:
            what = f'the entry "{".".join(key)}"' if key else "a minibatch"
            raise Untraceable(f"{what} is a {type(entry).__name__}. Pass plain TensorDicts of dense tensors")

    visit((), minibatch)
    return tuple(signature), entries
