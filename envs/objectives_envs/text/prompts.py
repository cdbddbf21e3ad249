"""Turning prompts into token ids."""

from collections.abc import Sequence
from typing import Any

from objectives_envs.text.examples import DataError, Example


def tokenize_prompts(examples: Sequence[Example], tokenizer: Any, limit: int | None) -> list[list[int]]:
    """The ids of each prompt, ready for the answer to follow. One over `limit` is an error, never cut."""
    texts = [_render(example, tokenizer) for example in examples]
    # A chat template writes the special tokens itself.
    prompts = tokenizer(texts, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    too_long = [index for index, prompt in enumerate(prompts) if limit is not None and len(prompt) > limit]
    if too_long:
        first, count, longest = too_long[0], len(prompts[too_long[0]]), max(map(len, prompts))
        raise DataError(
            f"{examples[first].place}: the prompt has {count} tokens, over the limit of {limit}. "
            f"Shorten or remove the prompts that are too long ({len(too_long)} or more), "
            f"or raise max_prompt_tokens to {longest} if the model has room."
        )
    for example, prompt in zip(examples, prompts, strict=True):
        if not prompt:
            raise DataError(f"{example.place}: the prompt has no tokens.")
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
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template raises what it likes, for example for a role that it lacks.
        raise DataError(f"{example.place}: the model's chat template refuses the prompt: {error}") from error
