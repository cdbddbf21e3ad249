"""Finds the assistant's turns in the histories that TorchRL's wrappers have scored."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from objectives._utils.keys import show


def special_tokens(tokenizer: Any) -> set[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return {*added, *tokenizer.all_special_tokens} - {""}


def entry_of(row: TensorDictBase, key: NestedKey) -> Any:
    try:
        return row[key]
    except (KeyError, AttributeError, ValueError):  # tensorclasses and tensors on the way raise these
        return None


def is_step(row: TensorDictBase) -> bool:
    """An environment gives each turn a row, so the earlier turns in such a row's history are another's."""
    return any(entry_of(row, key) is not None for key in (("next", "done"), "done", "step_count"))


def tokenized(history: Any, tokenizer: Any, **options: Any) -> TensorDictBase:
    return history.apply_chat_template(tokenizer=tokenizer, tokenize=True, return_dict=True, **options)


def assistant_turns(
    row: TensorDictBase, tokenizer: Any, tokens: Tensor, marked: Tensor, all_turns: bool
) -> Tensor:
    """Return the assistant's turns with their end tokens, which most of TorchRL's templates leave out."""
    history, chosen = entry_of(row, ("history", "full")), torch.zeros_like(marked)
    special = set(tokenizer.convert_tokens_to_ids(list(special_tokens(tokenizer))))
    ids, special = tokens.tolist(), special - ({tokenizer.pad_token_id} - {tokenizer.eos_token_id})
    spans = pad(marked, (1, 1)).diff().nonzero().view(-1, 2).tolist()
    messages = [] if history is None else list(history.unbind(0))
    turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for index in turns if len(spans) < len(turns) else ():
        if not messages[index].content:  # an empty turn is only its end token
            prompt = tokenized(history[:index], tokenizer, add_generation_prompt=True)["input_ids"]
            start = int((tokens != tokenizer.pad_token_id).int().argmax()) + len(prompt)
            spans += [[start, start]] if ids[start - len(prompt) : start] == prompt.tolist() else []
    cut_off = [messages[index].is_complete is False for index in turns]
    pairs = list(
        zip(sorted(spans), cut_off if len(spans) == len(turns) else [False] * len(spans), strict=True)
    )
    for (start, end), is_cut_off in pairs if all_turns else pairs[-1:]:
        last = end - 1
        while last > start and not tokenizer.decode(ids[last]).strip():
            last -= 1
        if last >= start and ids[last] in special:
            end = last + (not is_cut_off)
        elif not is_cut_off and end < len(ids) and ids[end] in special:
            end += 1
        elif not is_cut_off and messages and entry_of(row, ("history", "response")) is None:
            raise ValueError(
                "The wrapper's chat template ends an assistant's turn with no special token, so stopping "
                "would never be trained. Convert the turns as they were generated, or use from_chats."
            )
        chosen[start:end] = True
    return chosen


def check_end_log_probs(
    key: NestedKey, entry: Tensor, chosen: Tensor, marked: Tensor, advice: str = ""
) -> None:
    if (chosen & ~marked).any() and not entry[~marked].any():
        raise ValueError(
            f"In {show(key)}, RetrieveKL has put 0 in place of the log-prob of each end token, which the "
            f"chat template does not mark as the assistant's. Build it with assistant_only=False.{advice}"
        )
