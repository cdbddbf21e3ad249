"""Turning prompts into token ids, through the chat template, and finding the tokens that end an answer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from objectives_envs.text._columns import parsed
from objectives_envs.text.examples import DataError, Example

MAX_PROMPT_CHARACTERS = 1_000_000
"""A tokenizer takes hundreds of bytes for each character, and aborts the process when it runs out."""

_IGNORE_COLUMNS = "To ignore these columns, pass --no-template-columns (template_columns=False)."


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


def check_single_turn(examples: Sequence[Example]) -> None:
    """Refuse verl's rows for an agent, whose reward depends on tools or a partner that nobody runs here."""
    for example in examples:
        row, extra = example.columns, parsed(example.columns.get("extra_info"))
        names = ("need_tools_kwargs", "tools_kwargs", "interaction_kwargs")
        found = [f"extra_info.{name}" for name in names if isinstance(extra, Mapping) and extra.get(name)]
        agent = row.get("agent_name") or "single_turn_agent"
        is_verls = agent == "tool_agent" or "data_source" in row or "reward_model" in row
        if is_verls and agent != "single_turn_agent":
            found.insert(0, "agent_name")
        if found:
            raise DataError(
                f"{example.place}: the row is for one of verl's agents, which call tools over several turns "
                f"({', '.join(found)}). This command samples one answer and runs no tool. Use data for "
                "single turns, or remove those fields to train on the first turn alone."
            )


def end_tokens_of(tokenizer: Any) -> list[int]:
    """Return the tokenizer's end-of-sequence token, and the token with which its template ends an answer."""
    found = [tokenizer.eos_token_id, _end_of_turn(tokenizer) if tokenizer.chat_template else None]
    return [token for token in dict.fromkeys(found) if token is not None]


def tokenize_prompts(
    examples: Sequence[Example],
    tokenizer: Any,
    limit: int | None,
    template_kwargs: Mapping[str, Any],
    template_columns: bool,
) -> list[list[int]]:
    """Return the ids of each prompt, ready for the answer to follow. A prompt over `limit` is an error."""
    if unread := _unread(template_kwargs, tokenizer):
        raise DataError(
            f"chat_template_kwargs has {unread!r}, which the model's chat template does not read."
        )
    prompts, too_long = [], []
    for example in examples:
        own = _template_arguments(example) if template_columns else {}
        text = _render(check_size(example), tokenizer, {**template_kwargs, **own})
        unread = _unread(own, tokenizer)
        if "tools" in own and text == _render(example, tokenizer, {**template_kwargs, **own, "tools": None}):
            unread = "tools"
        if unread:
            raise DataError(
                f"{example.place}: the row gives {unread!r} to the model's chat template, which does not "
                f"read it. Use a model whose template does. {_IGNORE_COLUMNS}"
            )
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


def _template_arguments(example: Example) -> dict[str, Any]:
    """Return what the row's `tools` and `chat_template_kwargs` give the template. Either may be text."""
    cells = {name.strip().casefold(): cell for name, cell in example.columns.items()}
    try:
        tools = [{**parsed(tool)} for tool in parsed(cells.get("tools")) or ()]
        arguments = {**(parsed(cells.get("chat_template_kwargs")) or {})}
    except TypeError:
        raise DataError(
            f'{example.place}: "tools" must be a list of JSON objects, and "chat_template_kwargs" one such '
            f"object. {_IGNORE_COLUMNS}"
        ) from None
    arguments["tools"] = tools or arguments.get("tools")
    # A table fills in None where only other rows have an argument.
    return {name: value for name, value in arguments.items() if value is not None}


def _unread(arguments: Mapping[str, Any], tokenizer: Any) -> str | None:
    """Return an argument that the chat template never names, and so would ignore."""
    template = tokenizer.chat_template or ""  # it may be several, by name
    text = " ".join(template.values()) if isinstance(template, Mapping) else template
    return next((name for name in arguments if not re.search(rf"\b{re.escape(name)}\b", text)), None)


def _end_of_turn(tokenizer: Any) -> int | None:
    """Return the first marker after an assistant's message. In some templates it opens the next turn."""
    turns = [("user", "Question"), ("assistant", "THE-ANSWER"), ("user", "THE-REPLY")]
    chat = [{"role": role, "content": content} for role, content in turns]
    for messages in (chat[:2], chat):
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # A template raises what it likes. If it also refuses a prompt, that is reported.
            return None
        after = text.partition("THE-ANSWER")[2].partition("THE-REPLY")[0]
        markers = [
            (not token.special, after.index(token.content), -len(token.content), index)
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content in after
            and token.content.strip()
            and (token.special or token.content[0] in "<[")
        ]
        if markers:
            return min(markers)[-1]
    return None


def _render(example: Example, tokenizer: Any, arguments: Mapping[str, Any]) -> str:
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
            messages,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            tokenize=False,
            **arguments,
        )
    except Exception as error:  # A template raises what it likes, for example for a role that it lacks.
        raise DataError(f"{example.place}: the model's chat template refuses the prompt: {error}") from error
