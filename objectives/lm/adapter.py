"""Converting TorchRL's LLM batches, with their tensorclasses and ragged rows, to the `Tokens` layout."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from objectives.advantages.grouping import numbered
from objectives.batch.layout import Tokens


def from_torchrl(
    batch: TensorDictBase,
    tokenizer: Any,
    *,
    group_by: NestedKey = "query",
    generation_log_probs: bool = False,
    layout: Tokens = Tokens(),
) -> TensorDict:
    """Convert a batch from an `LLMCollector` or a `TransformersWrapper` to the `Tokens` layout.

    Each turn becomes a row, and its response becomes the chosen tokens. In a history that was scored, the
    chosen tokens are those of its assistant mask. Every entry that is one number per row, such as the reward
    or `mask_sample`, is carried over. The result has no old log-probs, so compute them with `Rescore`.

    Args:
        batch: A batch in TorchRL's layout, padded or ragged, of any batch shape.
        tokenizer: The tokenizer that the wrapper used. Its pad token must differ from its end token.
        group_by: The key of an entry, text or tensor. Rows with the same value there form a group.
        generation_log_probs: Whether to keep the response's log-probs as `generation_log_prob`. Those that
            `TransformersWrapper` generates are wrong for the first token, and at any temperature but 1.
        layout: The keys to write.

    Returns:
        A batch of size `[rows]`, for the layout `Tokens`, with a `group_id`.

    Examples:
        >>> from types import SimpleNamespace
        >>> tokenizer = SimpleNamespace(pad_token_id=0, eos_token_id=2)  # all that is read of one
        >>> batch = TensorDict(tokens={"prompt": [[5, 6]], "response": [[7, 2]]}, task=[3], batch_size=[1])
        >>> from_torchrl(batch, tokenizer, group_by="task")["token_mask"]
        tensor([[False, False,  True,  True]])
    """
    pad = tokenizer.pad_token_id
    if pad is None or pad == tokenizer.eos_token_id:
        raise ValueError(
            f"The pad token is {tokenizer.pad_token!r}, and the end token {tokenizer.eos_token!r}. "
            "TorchRL hides or deletes each token that equals the pad token, so answers lose their ends. "
            "Before collecting, set tokenizer.pad_token to a special token that is not otherwise used."
        )
    rows = batch.reshape(-1).unbind(0)
    texts = [_text(row, pad, generation_log_probs, layout) for row in rows]
    dense = {key: pad_sequence([text[key] for text in texts], batch_first=True) for key in texts[0]}
    result = TensorDict(dense, [len(rows)], device=dense[layout.tokens].device)
    result.set(layout.group_id, _group_ids(rows, group_by))
    for key in rows[0].keys(include_nested=True, leaves_only=True):
        if {"tokens", "masks", "log_probs"}.isdisjoint([key] if isinstance(key, str) else key):
            values = [row.get(key, None) for row in rows]
            if key not in result and all(isinstance(v, Tensor) and v.numel() == 1 for v in values):
                result.set(key, torch.stack([value.reshape(1) for value in values]))
    return result


def _text(
    row: TensorDictBase, pad: int, generation_log_probs: bool, layout: Tokens
) -> dict[NestedKey, Tensor]:
    prompt, response = row.get(("tokens", "prompt"), None), row.get(("tokens", "response"), None)
    if isinstance(prompt, Tensor) and isinstance(response, Tensor):
        tokens = torch.cat([prompt, response])
        chosen = torch.arange(len(tokens), device=tokens.device) >= len(prompt)
    else:
        tokens = _required(row, ("tokens", "full"), "Pass a batch that a TorchRL LLM wrapper has written to.")
        chosen = _required(
            row, ("masks", "all_assistant_mask"), 'Generate, or score with input_mode="history".'
        )
    text = {layout.tokens: tokens, layout.attention_mask: tokens != pad, layout.token_mask: chosen.bool()}
    if generation_log_probs:
        log_prob = _required(row, ("log_probs", "response"), "Generate with return_log_probs=True.")
        text[layout.generation_log_prob] = torch.nn.functional.pad(log_prob, (len(tokens) - len(log_prob), 0))
    return {key: value[tokens != pad] for key, value in text.items()}


def _group_ids(rows: tuple[TensorDictBase, ...], key: NestedKey) -> Tensor:
    if rows[0].get(key, None) is None:
        raise KeyError(f"The batch has no {key!r}. Name the entry that a group's rows share with group_by=.")
    labels = [repr(label.tolist() if isinstance(label := row[key], Tensor) else label) for row in rows]
    return numbered([labels])


def _required(row: TensorDictBase, key: NestedKey, advice: str) -> Tensor:
    value = row.get(key, None)
    if not isinstance(value, Tensor):
        raise KeyError(f"The batch has no {key!r}. {advice}")
    return value
