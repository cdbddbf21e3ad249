"""Turning prompts into token ids."""

from collections.abc import Sequence
from typing import Any

from objectives_envs.text.examples import DataError, Example

MAX_PROMPT_CHARACTERS = 1_000_000
"""A tokenizer takes hundreds of bytes for each character, and aborts the process when it runs out."""


def check_size(example: Example) -> Example:
    """Refuse a prompt that is too large to be counted in tokens."""
    prompt = example.prompt
    size = len(prompt) if isinstance(prompt, str) else sum(len(str(v)) for m in prompt for v in m.values())
    if size > MAX_PROMPT_CHARACTERS:
        raise DataError(
            f"{example.place}: the prompt has {size:,} characters, over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,}. Shorten or remove it."
        )
    return example


def tokenize_prompts(examples: Sequence[Example], tokenizer: Any, limit: int | None) -> list[list[int]]:
    """The ids of each prompt, ready for the answer to follow. One over `limit` is an error, never cut."""
    prompts, too_long = [], []
    for example in examples:
        text = _render(check_size(example), tokenizer)
        # A chat template writes the special tokens itself.
        prompt = tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
        if not prompt:
            raise DataError(f"{example.place}: the prompt has no tokens.")
        if limit is not None and len(prompt) > limit:
            too_long.append((example.place, len(prompt)))
        else:
            prompts.append(prompt)
    if too_long:
        (place, count), longest = too_long[0], max(count for _, count in too_long)
        raise DataError(
            f"{place}: the prompt has {count} tokens, over the limit of {limit}. "
            f"Shorten or remove the prompts that are too long ({len(too_long)} or more), "
            f"or raise max_prompt_tokens to {longest} if the model has room."
        )
    return prompts


def _render(example: Example, tokenizer: Any) -> str:
    prompt = example.prompt
    if not tokenizer.chat_template:
        if isinstance(prompt, str):
            return prompt
        raise DataError(
            f"{example.place}: the prompt is a chat, but the model has no chat template. Give text."
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages = messages[:-1]
    is_prefill = bool(messages) and messages[-1].get("role") == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=not is_prefill, continue_final_message=is_prefill, tokenize=False
        )
    except Exception as error:  # A template raises what it likes, for example for a role that it lacks.
        raise DataError(f"{example.place}: the model's chat template refuses the prompt: {error}") from error
