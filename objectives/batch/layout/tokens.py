"""The layout of rows of tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, missing, ragged, show
from objectives._utils.numerics import same_but_for_ones
from objectives.batch.layout.base import Layout, as_list
from objectives.batch.layout.cutting import cut_rows


@dataclass(frozen=True, kw_only=True)
class Tokens(Layout):
    """One decision per token: a batch of size `[B]` holds `[B, T]` decisions.

    Position `t` of every entry belongs to `tokens[:, t]`; only the model wrapper shifts.

    Attributes:
        attention_mask: False on padding. Under this key it is read if it is there; any other is required.
        token_mask: True on the tokens that the policy chose.
        position_ids: For packed rows, `[B, T]`: a sequence begins at each 0, and an entry that is per sample
            is stored per token. It is optional in the same way.
        episode_id: Rows with one id are the turns of one episode, in the batch's order. It is optional in
            the same way.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(answer=[[0, 1, 0, 1, 1]], position_ids=[[0, 1, 0, 1, 2]], batch_size=[1])
        >>> totals = o.grpo(None, layout=o.Tokens(token_mask="answer")).count(batch)
        >>> totals.decisions, totals.sequences
        (tensor(3), tensor(2))
    """

    tokens: Key = "tokens"
    attention_mask: Key | None = "attention_mask"
    token_mask: Key = "token_mask"
    position_ids: Key | None = "position_ids"
    episode_id: Key | None = "episode_id"
    old_log_prob: Key = "old_log_prob"

    decision: ClassVar[str] = "token"

    def shape_of(self, batch: TensorDictBase) -> torch.Size:
        if batch.ndim != 1:
            refuse_torchrl_layout(batch)
            raise ValueError(
                f"The batch has size {list(batch.shape)}, but Tokens() needs [B], one row per sequence. "
                "Flatten rows with batch.reshape(-1), or set batch.batch_size = [B] if the last is tokens."
            )
        chosen = dense_entry(batch, self.token_mask)
        if not isinstance(chosen, Tensor):
            refuse_torchrl_layout(batch)
            advice = "Store a [B, T] tensor that is true on the tokens that the policy chose."
            raise missing([self.token_mask], batch, advice)
        tokens = dense_entry(batch, self.tokens)
        shape = (tokens if isinstance(tokens, Tensor) else chosen).shape[:2]
        if len(shape) != 2 or not same_but_for_ones(chosen.shape, shape):
            wanted = f"{list(shape)} like {show(self.tokens)}" if len(shape) == 2 else "[B, T]"
            raise ValueError(
                f"{show(self.token_mask)} has shape {list(chosen.shape)}, but must be {wanted}. "
                "Position t of every entry belongs to tokens[:, t]; do not shift it."
            )
        return shape

    def choices_in(self, batch: TensorDictBase) -> list[Key]:
        return [self.token_mask, *self.padding_in(batch)]

    def structure_keys(self) -> list[Key]:
        return [
            *self.mask_keys(),
            self.tokens,
            *as_list(self.attention_mask),
            self.token_mask,
            *as_list(self.position_ids),
        ]

    def positions_in(self, batch: TensorDictBase) -> Key | None:
        return self._to_read(batch, "position_ids")

    def episodes_in(self, batch: TensorDictBase) -> Key | None:
        return self._to_read(batch, "episode_id")

    def _to_read(self, batch: TensorDictBase, name: str) -> Key | None:
        """The key of an optional entry, unless it is the default one and the batch lacks it."""
        key = getattr(self, name)
        return None if key == name and self.find(batch, key) is None else key

    def shape_advice(self, found: torch.Size, shape: torch.Size) -> str:
        if found[:2] == shape:
            return "Give one number per token: of logits, the log-softmax gathered at the token."
        return "Position t of every entry belongs to tokens[:, t]; do not shift or cut it."

    def padding_in(self, batch: TensorDictBase) -> list[Key]:
        return as_list(self._to_read(batch, "attention_mask"))

    def cut(
        self, batch: TensorDictBase, used: Tensor | None, rows: int | None, tokens: int | None
    ) -> list[TensorDictBase]:
        used = torch.ones(self.shape_of(batch), dtype=torch.bool) if used is None else used
        return cut_rows(batch, used, rows, tokens) if len(batch) else [batch]

    def impose(self, other: Any, entries: TensorDictBase) -> None:
        positions = getattr(other, "position_ids", self.position_ids)
        if self.position_ids not in (None, positions):
            raise ValueError(
                f"A network's layout has position_ids={positions!r}, but here it is {self.position_ids!r}. "
                "Give both the same layout."
            )
        if getattr(other, "token_mask", self.token_mask) != self.token_mask:
            entries.set(other.token_mask, entries.get(self.token_mask))

    def blank_row(self, batch: TensorDictBase) -> TensorDictBase:
        row = super().blank_row(batch)
        for key in self.padding_in(row):
            row.get(key).fill_(1)  # attention over nothing is NaN
        return row


def refuse_torchrl_layout(batch: TensorDictBase) -> None:
    if any((kind, part) in batch.keys(True) for kind in ("history", "tokens") for part in ("prompt", "full")):
        raise ValueError(
            "This batch comes from TorchRL's LLM stack. Convert it with objectives.lm.from_torchrl, "
            "or give it as it is to objectives.compat.GRPOLoss."
        )


def dense_entry(batch: TensorDictBase, key: Key) -> Any:
    try:
        entry = batch.get(key, None)
    except RuntimeError as error:  # a lazy stack cannot stack rows of different lengths
        raise ragged(key) from error
    if isinstance(entry, Tensor) and entry.is_nested:
        raise ragged(key)
    return entry
