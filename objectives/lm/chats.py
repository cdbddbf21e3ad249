"""From lists of messages to the rows of `Tokens`."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from objectives.batch.layout import Tokens

Chat = Sequence[Mapping[str, Any]]


def from_chats(
    chats: Sequence[Chat],
    tokenizer: Any,
    *,
    last_turn_only: bool = False,
    layout: Tokens = Tokens(),
    **template_options: Any,
) -> TensorDict:
    """Tokenize chats into a batch with a row for each, to train on the assistant's turns.

    It writes `tokens`, `attention_mask` and `token_mask`, padded on the right. `token_mask` is true on every
    assistant turn and its end token. A turn is what the chat template adds after its generation prompt,
    including tool calls, so the template needs no generation markers.

    A template that rewrites earlier turns is refused, because the policy would have seen a different text.

    Args:
        chats: Lists of messages, each with a `role`.
        tokenizer: A Hugging Face tokenizer with a chat template.
        last_turn_only: Choose only each chat's last assistant turn, and leave out what follows it.
        layout: The keys to write.
        template_options: Arguments for `apply_chat_template`, such as `tools` or `enable_thinking`.

    Returns:
        A batch of size `[len(chats)]`, for the layout `Tokens`.

    Examples:
        >>> from transformers import AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> chat = [{"role": "user", "content": "1 + 8?"}, {"role": "assistant", "content": "Nine."}]
        >>> batch = from_chats([chat], tokenizer)
        >>> tokenizer.decode(batch["tokens"][batch["token_mask"]])
        'Nine.<|im_end|>'
    """
    _check(chats, tokenizer)
    template = _Template(tokenizer, template_options)
    rows = []
    for index, chat in enumerate(chats):
        turns = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
        if last_turn_only and turns:
            chat, turns = chat[: turns[-1] + 1], turns[-1:]
        try:
            rows.append(template.row(list(chat), turns))
        except ValueError as error:
            raise ValueError(f"chats[{index}]: {error}") from error
    tokens, chosen = map(list, zip(*rows, strict=True))
    entries = {
        layout.tokens: pad_sequence(tokens, batch_first=True, padding_value=tokenizer.pad_token_id or 0),
        layout.attention_mask: pad_sequence([torch.ones_like(row) for row in chosen], batch_first=True),
        layout.token_mask: pad_sequence(chosen, batch_first=True),
    }
    return TensorDict({key: entry for key, entry in entries.items() if key is not None}, [len(rows)])


def _check(chats: Sequence[Chat], tokenizer: Any) -> None:
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            f"from_chats needs to know where each token stands in the text, and a {type(tokenizer).__name__} "
            "does not tell. Load the tokenizer with AutoTokenizer; of a processor, pass .tokenizer."
        )
    if not len(chats):
        raise ValueError("chats is empty.")
    for index, chat in enumerate(chats):
        if not len(chat) or not all(isinstance(message, Mapping) and "role" in message for message in chat):
            raise ValueError(
                f'chats[{index}] must be a list of messages such as {{"role": "user", "content": "Hi"}}, '
                f"but is {chat!r:.80}. Put a single chat in a list too."
            )
        if chat[0]["role"] == "assistant":
            raise ValueError(f"chats[{index}] begins with an assistant turn. Put its prompt before it.")


class _Template:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.render = partial(tokenizer.apply_chat_template, tokenize=False, **options)
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special = tuple(sorted({*added, *tokenizer.all_special_tokens} - {""}, key=len, reverse=True))
        self.end_pattern = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.special))})+")

    def row(self, chat: Chat, turns: list[int]) -> tuple[Tensor, Tensor]:
        text = self.render(chat)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = torch.tensor(encoded["offset_mapping"]).reshape(-1, 2).unbind(1)
        chosen = torch.zeros(len(starts), dtype=torch.bool)
        for turn in turns:
            prompt, answer = self._turn(chat, turn)
            if not text.startswith(prompt + answer):
                raise ValueError(
                    f"the chat template rewrites message {turn} or an earlier one once more messages follow, "
                    "so one row cannot hold the text that each turn was chosen after. Pass the chat up to "
                    "each assistant turn as a chat of its own, with last_turn_only=True, or pass a "
                    "chat_template= that leaves earlier turns as they are."
                )
            chosen |= (ends > len(prompt)) & (starts < len(prompt + answer))
        return torch.tensor(encoded["input_ids"], dtype=torch.long), chosen

    def _turn(self, chat: Chat, turn: int) -> tuple[str, str]:
        """Return the text that the policy was given, and the text that it added."""
        prompt, text = self.render(chat[:turn], add_generation_prompt=True), self.render(chat[: turn + 1])
        if not text.startswith(prompt):
            raise ValueError(
                f"the chat template rewrites its generation prompt, which ends in {prompt[-40:]!r}, once "
                f"message {turn} is there. Pass the options that the turn was sampled with, or a "
                "chat_template= that keeps its prompt."
            )
        answer, content = self._through_end_token(text[len(prompt) :]), chat[turn].get("content")
        if isinstance(content, str) and content.strip() and prompt == self.render(chat[:turn]):
            # The template has no generation prompt, so the turn's header is still in front of the content.
            header = answer[: max(answer.rfind(content.strip(), 0, len(self._strip_end(answer))), 0)]
            prompt, answer = prompt + header, answer[len(header) :]
        return prompt, answer

    def _through_end_token(self, turn: str) -> str:
        """Cut off what the template puts after the end token, such as a line break."""
        words = self._strip_end(turn)
        closing = self.end_pattern.match(turn, len(words))
        first, end, _ = (closing[0] if closing else "").partition(self.tokenizer.eos_token or "\0")
        return words + first + end

    def _strip_end(self, turn: str) -> str:
        """Cut off the special tokens and the white space at the end of a turn."""
        while (turn := turn.rstrip()).endswith(self.special):
            turn = turn.removesuffix(next(token for token in self.special if turn.endswith(token)))
        return turn
