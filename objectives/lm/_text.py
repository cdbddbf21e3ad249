"""Reading rows of tokens out of a batch, with errors that name the key."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from objectives._utils.keys import missing
from objectives.batch.layout import Tokens
from objectives.batch.layout.tokens import dense_entry
from objectives.functional.token_scores import check_token_ids
from objectives.lm._readers import PAD, transformer_of
from objectives.lm._sequences import Sequences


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
    transformer = transformer_of(model)
    if tokens.device != (device := transformer.get_input_embeddings().weight.device):
        raise ValueError(
            f'"{key}" is on {tokens.device}, but the model is on {device}. Move the batch there.'
        )
    real = torch.ones_like(tokens).bool() if mask_key is None else read_per_token(batch, mask_key, key).bool()
    check_token_ids(tokens[real], len(transformer.get_input_embeddings().weight))
    return tokens.long().masked_fill(~real, PAD)


def read_per_token(batch: TensorDictBase, key: NestedKey, tokens_key: NestedKey) -> Tensor:
    entry, shape = _read(batch, key), batch[tokens_key].shape
    if entry.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f'"{key}" has shape {list(entry.shape)}, but "{tokens_key}" has shape {list(shape)}. '
            "Position t of every entry belongs to token t: do not shift it."
        )
    return entry.reshape(shape)


def read_ids(batch: TensorDictBase, key: NestedKey, chosen: Tensor, model: nn.Module) -> Tensor:
    """Read several token ids for each position, `[B, T, K]`. Only those of chosen tokens are checked."""
    ids = _read(batch, key)
    if ids.ndim != 3 or ids.shape[:2] != chosen.shape or ids.is_floating_point():
        raise ValueError(
            f'"{key}" must hold integer token ids of shape [B, T, K] with [B, T] = {list(chosen.shape)}, but '
            f"is {ids.dtype} of shape {list(ids.shape)}. Position t belongs to token t: do not shift it."
        )
    try:
        check_token_ids(ids[chosen], len(transformer_of(model).get_input_embeddings().weight))
    except ValueError as error:
        raise ValueError(f'In "{key}": {error}') from None
    return ids.long()


def _read(batch: TensorDictBase, key: NestedKey) -> Tensor:
    value = dense_entry(batch, key)
    if value is None:
        raise missing([key], batch, "Add it, or name the key that holds it.")
    if not isinstance(value, Tensor):
        raise ValueError(
            f'"{key}" must be a tensor, but is a {type(value).__name__}. '
            "Convert a batch in TorchRL's LLM layout with objectives.lm.from_torchrl."
        )
    return value
