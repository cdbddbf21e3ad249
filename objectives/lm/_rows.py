"""What the converters share: padding rows into a batch, and ids that hold across calls and ranks."""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from objectives.batch.layout import Tokens

DONE = ("next", "done")

Row = dict[Any, Tensor]
"""The entries of one row that have a value for each of its tokens."""


def padded(rows: Sequence[Row], layout: Tokens, pad_token: int = 0) -> TensorDict:
    """Return the rows padded on the right, with an attention mask."""
    batch = TensorDict({}, [len(rows)], device=rows[0][layout.tokens].device)
    for key in rows[0]:
        padding = pad_token if key == layout.tokens else 0
        batch.set(key, pad_sequence([row[key] for row in rows], batch_first=True, padding_value=padding))
    if layout.attention_mask is not None:
        real = [torch.ones_like(row[layout.token_mask]) for row in rows]
        batch.set(layout.attention_mask, pad_sequence(real, batch_first=True))
    return batch


def plain(value: Any) -> Any:
    """Return a tensor or an array as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def group_ids(labels: Iterable[Any]) -> Tensor:
    """Return a hash of each label, which is the same in every call and process."""
    digests = (hashlib.blake2b(repr(plain(label)).encode(), digest_size=8).digest() for label in labels)
    return torch.tensor([int.from_bytes(digest) >> 1 for digest in digests])


def episode_ids(numbers: Sequence[int]) -> Tensor:
    """Move a call's episode numbers to a range of its own. No seed applies, since ranks may share one."""
    return torch.tensor(numbers) + secrets.randbits(62)
