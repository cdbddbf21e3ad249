"""From lists of messages to the rows of `Tokens`."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from objectives.batch.layout import Tokens
from objectives.lm._rows import Row, group_ids, padded, plain
from objectives.lm._template import Chat, Template


def from_chats(
    chats: Sequence[Chat],
    tokenizer: Any,
    *,
    rewards: Sequence[Sequence[float] | float] | None = None,
    ended: Sequence[bool] | bool | None = None,
    last_turn_only: bool = False,
    layout: Tokens = Tokens(),
    **template_options: Any,
) -> TensorDict:
    """Tokenize chats into a batch with a row for each, to train on the assistant's turns.

    It writes `tokens`, `attention_mask` and `token_mask`, padded on the right. `token_mask` is true on every
    assistant turn and its end token. A turn is what the chat template adds after its generation prompt,
    including tool calls, so the template needs no generation markers.

    A template is refused if it rewrites earlier turns, leaves out what the model wrote, or ends a turn with
    no token. If you have the tokens that were sampled, use `from_turns`.

    Args:
        chats: Lists of messages, each with a `role`.
        tokenizer: A Hugging Face tokenizer with a chat template.
        rewards: For each chat, a reward for each assistant turn, or one number for its last turn. Each is
            stored at its turn's last token. Chats with the same prompt then get the same `group_id`.
        ended: For each chat, whether its last assistant turn ended by itself, as by default. If the sampler
            cut it off, no end token is chosen.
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
    ends = [ended is not False] * len(chats) if ended is None or isinstance(ended, bool) else plain(ended)
    for name, values in (("rewards", rewards), ("ended", ends)):
        if values is not None and len(values) != len(chats):
            raise ValueError(f"{name} has {len(values)} entries for {len(chats)} chats.")
    if not all(each in (True, False) for each in ends):
        raise ValueError(f"ended must be True or False for each chat, but is {ended!r:.80}.")
    template, rows = Template(tokenizer, template_options), []
    for index, chat in enumerate(chats):
        turns = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
        try:
            earned = None if rewards is None else _per_turn(rewards[index], len(turns))
            if last_turn_only and turns:
                if earned is not None and any(earned[:-1]):
                    raise ValueError(
                        f"last_turn_only=True would lose the rewards {earned[:-1]!r:.60} of earlier turns. "
                        "Give this chat one number: their sum, or the last if the others have their own rows."
                    )
                chat, turns = chat[: turns[-1] + 1], turns[-1:]
            rows.append(_row(tokenizer, *template.spans(chat, turns, ends[index]), earned, layout))
        except ValueError as error:
            raise ValueError(f"chats[{index}]: {error}") from error
    batch = padded(rows, layout, tokenizer.pad_token_id or 0)
    if rewards is not None:
        prompts = (row[layout.tokens][row[layout.token_mask].cumsum(0) == 0] for row in rows)
        batch.set(layout.group_id, group_ids(prompts))
    return batch


def _per_turn(rewards: Any, turns: int) -> list[float]:
    rewards = plain(rewards)
    rewards = list(rewards) if isinstance(rewards, Sequence) else [0.0] * (turns - 1) + [rewards]
    if len(rewards) != turns or not all(isinstance(plain(each), int | float) for each in rewards):
        raise ValueError(
            f"it has {turns} assistant turns, which each need a number, but got {rewards!r:.80}."
        )
    return rewards


def _row(
    tokenizer: Any, text: str, spans: list[tuple[int, int]], rewards: list[float] | None, layout: Tokens
) -> Row:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = zip(*encoded["offset_mapping"], strict=True)
    chosen, lasts = torch.zeros(len(starts), dtype=torch.bool), []
    for start, end in spans:
        lasts.append(bisect_left(starts, end) - 1)
        chosen[bisect_right(ends, start) : lasts[-1] + 1] = True
    row = {layout.tokens: torch.tensor(encoded["input_ids"]), layout.token_mask: chosen}
    if rewards is not None:
        row[layout.reward] = torch.zeros(len(starts))
        row[layout.reward][lasts] = torch.tensor([float(each) for each in rewards[-len(spans) :]])
    return row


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
