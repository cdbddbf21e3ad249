"""Reading rows of tokens out of a batch, with errors that name the key."""

from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from objectives._utils.keys import missing
from objectives.functional.token_scores import check_token_ids
from objectives.lm._readers import PAD, transformer_of


def read_text(batch: TensorDictBase, key: NestedKey, mask_key: NestedKey, model: nn.Module) -> Tensor:
    """The token ids `[B, T]`, with `PAD` in place of whatever stands at the padded positions."""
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
    real = read_mask(batch, mask_key, key)
    check_token_ids(tokens[real], len(transformer.get_input_embeddings().weight))
    return tokens.long().masked_fill(~real, PAD)


def read_mask(batch: TensorDictBase, key: NestedKey, tokens_key: NestedKey) -> Tensor:
    mask, shape = _read(batch, key), batch[tokens_key].shape
    if mask.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f'"{key}" has shape {list(mask.shape)}, but "{tokens_key}" has shape {list(shape)}. '
            "Position t of a mask belongs to token t: do not shift it."
        )
    return mask.reshape(shape).bool()


def read_ids(batch: TensorDictBase, key: NestedKey, chosen: Tensor, model: nn.Module) -> Tensor:
    """Several token ids for each chosen token, `[N, K]`."""
    ids = _read(batch, key)
    if ids.ndim != 3 or ids.shape[:2] != chosen.shape or ids.is_floating_point():
        raise ValueError(
            f'"{key}" must hold integer token ids of shape [B, T, K] with [B, T] = {list(chosen.shape)}, but '
            f"is {ids.dtype} of shape {list(ids.shape)}. Position t belongs to token t: do not shift it."
        )
    ids = ids[chosen].long()
    try:
        check_token_ids(ids, len(transformer_of(model).get_input_embeddings().weight))
    except ValueError as error:
        raise ValueError(f'In "{key}": {error}') from None
    return ids


def _read(batch: TensorDictBase, key: NestedKey) -> Tensor:
    value = batch.get(key, None)
    if value is None:
        raise missing([key], batch, "Add it, or name the key that holds it.")
    if not isinstance(value, Tensor):
        raise ValueError(
            f'"{key}" must be a tensor, but is a {type(value).__name__}. '
            "Convert a batch in TorchRL's LLM layout with objectives.lm.from_torchrl."
        )
    return value
