"""Reading rows of tokens out of a batch, with errors that name the key."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import pad

from objectives._utils.keys import missing
from objectives.batch.layout import Tokens
from objectives.batch.layout.tokens import dense_entry, refuse_torchrl_layout
from objectives.functional.token_scores import check_token_ids
from objectives.lm._readers import PAD, input_device, transformer_of

SAMPLING_IDS = "sampling_ids"
NOWHERE = -1
"""The index of a last entry in each list of tokens, which stands for padding."""


class Sequences:
    """A flat list of the tokens in `text`, `[B, T]`, without those that are `PAD`.

    `chosen` marks the tokens that the policy chose, and `begins` the first token of each sequence.

    Attributes:
        ids, row, column, sequence, position: Each token's id, and its place in the batch and its sequence.
        predicts: For each token, whether the next one is chosen.
        starts, ends, first_chosen, last_chosen: Indices of tokens, for each sequence that has a chosen one.
        is_packed: Whether any row has several such sequences.
    """

    def __init__(self, text: Tensor, chosen: Tensor, begins: Tensor) -> None:
        real = text != PAD
        row, column = real.nonzero().unbind(1)
        chosen, begins = chosen[real], begins[real]
        starts, sequence = begins.nonzero()[:, 0], begins.cumsum(0) - 1
        position = torch.arange(len(row), device=text.device) - starts[sequence]
        self.ids, self.predicts = pad(text[real], (0, 1), value=PAD), pad(chosen, (0, 1)).roll(-1)
        self.row, self.column = pad(row, (0, 1)), pad(column, (0, 1))
        self.sequence, self.position = pad(sequence, (0, 1), value=len(starts)), pad(position, (0, 1))

        picked = chosen.nonzero()[:, 0]
        scored, counts = sequence[picked].unique_consecutive(return_counts=True)
        self.starts, self.ends = starts[scored], pad(starts, (0, 1), value=len(row))[scored + 1]
        self.first_chosen, self.last_chosen = picked[counts.cumsum(0) - counts], picked[counts.cumsum(0) - 1]
        self.is_packed = bool((row[self.starts].diff() == 0).any())


def text_keys(layout: Tokens) -> tuple[list[NestedKey], list[NestedKey]]:
    """Return the keys that `read_sequences` reads, and those that a batch may lack."""
    reads = (layout.tokens, layout.attention_mask, layout.token_mask)
    return list(filter(None, reads)), list(filter(None, (layout.attention_mask, layout.position_ids)))


def read_sequences(batch: TensorDictBase, layout: Tokens, model: nn.Module) -> tuple[Sequences, Tensor]:
    """Return the batch's sequences, and the mask `[B, T]` of its chosen tokens."""
    dense_entry(batch, layout.tokens)  # so that ragged rows are refused by this name
    positions = layout.positions_in(batch)
    # Transformers' own packed batches have no mask. In any other, a missing one would hide left padding.
    unmasked = positions is not None and not layout.padding_in(batch)
    text = read_text(batch, layout.tokens, None if unmasked else layout.attention_mask, model)
    real, chosen = text != PAD, read_per_token(batch, layout.token_mask, layout.tokens).bool()
    begins = real.cumsum(1) == 1
    if positions is not None:
        begins |= read_per_token(batch, positions, layout.tokens) == 0
    unpredictable = chosen & (begins | ~real)
    if unpredictable.any():
        row, column = unpredictable.nonzero()[0].tolist()
        raise ValueError(
            f'"{layout.token_mask}" is true at row {row}, position {column}, which is padding or a '
            "sequence's first token. Set it only on the tokens that the policy chose after its prompt."
        )
    return Sequences(text, chosen, begins), chosen


def read_text(batch: TensorDictBase, key: NestedKey, mask_key: NestedKey | None, model: nn.Module) -> Tensor:
    """Return the token ids `[B, T]`, with `PAD` in place of whatever stands at the padded positions."""
    tokens = _read(batch, key)
    if tokens.ndim != 2 or tokens.is_floating_point():
        raise ValueError(
            f'"{key}" must hold integer token ids of shape [B, T], but is {tokens.dtype} of shape '
            f"{list(tokens.shape)}. A collector's batch has a time dimension: call batch.reshape(-1) first."
        )
    if tokens.device != (device := input_device(model)):
        raise ValueError(
            f'"{key}" is on {tokens.device}, but the model is on {device}. Move the batch there.'
        )
    real = torch.ones_like(tokens).bool() if mask_key is None else read_per_token(batch, mask_key, key).bool()
    check_token_ids(tokens[real], len(transformer_of(model).get_input_embeddings().weight))
    return tokens.long().masked_fill(~real, PAD)


def read_per_token(batch: TensorDictBase, key: NestedKey, tokens_key: NestedKey) -> Tensor:
    entry, shape = _read(batch, key), batch[tokens_key].shape
    if entry.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f'"{key}" has shape {list(entry.shape)}, but "{tokens_key}" has shape {list(shape)}. '
            "Position t of every entry belongs to token t: do not shift it."
        )
    return entry.reshape(shape)


def read_ids(
    batch: TensorDictBase, key: NestedKey, chosen: Tensor, model: nn.Module, padded: bool = False
) -> Tensor | None:
    """Read several ids for each position, `[B, T, K]`, if the batch has them. `padded` allows `PAD`."""
    if key not in batch:
        return None
    ids = _read(batch, key)
    if ids.ndim != 3 or ids.shape[:2] != chosen.shape or ids.is_floating_point():
        raise ValueError(
            f'"{key}" must hold integer token ids of shape [B, T, K] with [B, T] = {list(chosen.shape)}, but '
            f"is {ids.dtype} of shape {list(ids.shape)}. Position t belongs to token t: do not shift it."
        )
    try:
        check_token_ids(
            ids[chosen[..., None] & ((ids != PAD) | (not padded))],
            len(transformer_of(model).get_input_embeddings().weight),
        )
    except ValueError as error:
        raise ValueError(f'In "{key}": {error}') from None
    return ids.long()


def read_sampling_ids(
    batch: TensorDictBase, layout: Tokens, chosen: Tensor, model: nn.Module
) -> Tensor | None:
    ids = read_ids(batch, SAMPLING_IDS, chosen, model, padded=True)
    if ids is not None:
        drawn = read_per_token(batch, layout.tokens, layout.tokens)[..., None]
        for row, column in (chosen & (ids != PAD).any(2) & (ids != drawn).all(2)).nonzero()[:1].tolist():
            raise ValueError(
                f'The token at row {row}, position {column} is not among its "{SAMPLING_IDS}", so it cannot '
                "have been drawn from them. Position t belongs to token t: do not shift it."
            )
    return ids


def _read(batch: TensorDictBase, key: NestedKey) -> Tensor:
    value = dense_entry(batch, key)
    if isinstance(value, Tensor):
        return value
    refuse_torchrl_layout(batch)
    if value is None:
        raise missing([key], batch, "Add it, or name the key that holds it.")
    raise ValueError(f'"{key}" must be a tensor, but is a {type(value).__name__}.')
