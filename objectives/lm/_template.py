"""Finding the assistant's turns in the text that a chat template writes."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from objectives.batch.histories import special_tokens

Chat = Sequence[Mapping[str, Any]]

_OR_FROM_TURNS = "or give the sampled tokens to from_turns."
_WRITTEN = ("reasoning_content", "reasoning", "thinking", "content", "refusal", "tool_calls", "function_call")
"""The fields of a message that hold what the model wrote, in the order in which it writes them."""


def _squeezed(text: str) -> str:
    """Templates trim and rearrange white space."""
    return "".join(text.split())


def _check_cut_off(message: Mapping[str, Any], written: str, turn: int) -> None:
    """A template takes a message to be finished, so it may close a thought that the model never closed."""
    fields = [key for key in _WRITTEN if message.get(key)] or ["content"]
    if isinstance(last := message[fields[-1]], str):
        last, found = _squeezed(last), _squeezed(written)
        if not (found in last if fields == ["content"] else found.endswith(last)):
            raise ValueError(
                f"message {turn} was cut off, but the chat template adds text that the model did not write: "
                f"{written!r:.80}. Pass the options that the turn was sampled with, {_OR_FROM_TURNS}"
            )


class _Unrendered(ValueError):
    pass


class _LeftOut(ValueError):
    pass


class Template:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.special = tuple(sorted(special_tokens(tokenizer), key=len, reverse=True))
        one = rf"(?:{'|'.join(map(re.escape, self.special))})"
        self.marker, self.markers = re.compile(rf"\s*{one}"), re.compile(rf"\s*{one}+")

    def spans(self, chat: Chat, turns: list[int], ended: bool) -> tuple[str, list[tuple[int, int]]]:
        """Return the chat's text, and where in it each of the messages `turns` was chosen."""
        filled = [{**message, "content": message.get("content") or ""} for message in chat]
        try:
            return self._spans(filled, turns, ended)
        except _LeftOut:  # DeepSeek's template writes the calls only of a message without content.
            bare = [{**m, "content": m["content"] or None} if m.get("tool_calls") else m for m in filled]
            with contextlib.suppress(ValueError):
                return self._spans(bare, turns, ended)
            raise

    def _spans(self, chat: list[Any], turns: list[int], ended: bool) -> tuple[str, list[tuple[int, int]]]:
        text, spans = self._render(chat), list[tuple[int, int]]()
        for number, turn in enumerate(turns):
            span = self._after(chat, text, spans, turns[0], turns[number - 1], turn) if number else None
            spans.append(span or self._from_the_start(chat, text, turn))
        for number, (turn, (start, end)) in enumerate(zip(turns, spans, strict=True)):
            words, is_last = start + len(self._strip_end(text[start:end])), turn == len(chat) - 1
            closing = self.marker.match(text, words, end)
            if not ended and turn == turns[-1]:
                end = closing.end() - len(closing[0].lstrip()) if closing else end
                _check_cut_off(chat[turn], text[start:end], turn)
                text = text[:end] if is_last else text
            elif closing is None:  # GLM's turn ends in the next role's marker.
                reply = {"role": "tool" if chat[turn].get("tool_calls") else "user", "content": "."}
                longer = self._render([*chat, reply]) if is_last else text
                closing = self.marker.match(longer, end)
                if closing is None or longer[start:end] != text[start:end]:
                    raise ValueError(
                        f"the chat template ends message {turn} with no special token, so stopping would "
                        f"never be trained. Pass a chat_template= that writes an end token, {_OR_FROM_TURNS}"
                    )
                end = closing.end()
                text = longer[:end] if is_last else text
            spans[number] = start, end
        return text, spans

    def _after(
        self, chat: list[Any], text: str, spans: list[tuple[int, int]], first: int, last: int, turn: int
    ) -> tuple[int, int] | None:
        """Find a turn from a short chat that leaves out all but the `last` one, so that time stays linear."""
        (start, end), short = spans[-1], chat[:first] + chat[last : turn + 1]
        try:
            prompt, answer = self._turn(short, turn)
        except ValueError:
            return None
        known = text[: spans[0][0]] + text[start:end]
        if not prompt.startswith(known) or not text.startswith(prompt[len(known) :] + answer, end):
            return None
        start = end + len(prompt) - len(known)
        return start, start + len(answer)

    def _from_the_start(self, chat: list[Any], text: str, turn: int) -> tuple[int, int]:
        prompt, answer = self._turn(chat[: turn + 1], turn)
        if not text.startswith(prompt + answer):
            raise ValueError(
                f"the chat template rewrites message {turn} or an earlier one once more messages follow, "
                "so one row cannot hold the text that each turn was chosen after. Pass the chat up to each "
                "assistant turn as a chat of its own, with last_turn_only=True, or pass a chat_template= "
                f"that leaves earlier turns as they are, {_OR_FROM_TURNS}"
            )
        return len(prompt), len(prompt) + len(answer)

    def _turn(self, chat: list[Any], turn: int) -> tuple[str, str]:
        """Return the text that the policy was given for the chat's last message, and what it added."""
        *before, message = chat
        prompt, text = self._render(before, add_generation_prompt=True), self._render(chat)
        if not text.startswith(prompt):
            raise ValueError(
                f"the chat template rewrites its generation prompt, which ends in {prompt[-40:]!r}, once "
                f"message {turn} is there. Pass the options that the turn was sampled with, or a "
                f"chat_template= that keeps its prompt, {_OR_FROM_TURNS}"
            )
        for field in filter(message.get, _WRITTEN):
            if self._leaves_out(field, chat, prompt, text):
                raise _LeftOut(
                    f"the chat template leaves out the {field} of message {turn}. Put all that the model "
                    f"wrote in its content alone, or pass a chat_template= that keeps it, {_OR_FROM_TURNS}"
                )
        answer, content = self._through_end_token(text[len(prompt) :]), message["content"]
        if isinstance(content, str) and content.strip() and prompt == self._render(before):
            # The template has no generation prompt, so the turn's header is still in front of the content.
            header = answer[: max(answer.rfind(content.strip(), 0, len(self._strip_end(answer))), 0)]
            prompt, answer = prompt + header, answer[len(header) :]
        return prompt, answer

    def _leaves_out(self, field: str, chat: list[Any], prompt: str, text: str) -> bool:
        *before, message = chat
        if isinstance(message[field], str):
            words = _squeezed(message[field])  # they may begin in the prompt, as "<think>" does
            if words not in _squeezed(text)[max(len(_squeezed(prompt)) - len(words) + 1, 0) :]:
                return True
            if not (words and field == "content" and message.get("tool_calls")):  # a call may repeat them
                return False
        without = {"content": ""} | {key: value for key, value in message.items() if key != field}
        try:
            return text == self._render([*before, without])
        except _Unrendered:  # a template may insist on calls or content
            return False

    def _render(self, chat: Chat, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **self.options | options)
        except (TemplateError, TypeError) as error:
            raise _Unrendered(f"the chat template cannot write these messages: {error}") from error

    def _through_end_token(self, turn: str) -> str:
        """Cut off what the template puts after the end token, such as a line break."""
        words = self._strip_end(turn)
        closing = self.markers.match(turn, len(words))
        if closing is None:
            return turn
        first, end, _ = closing[0].partition(self.tokenizer.eos_token or "\0")
        return words + first + end

    def _strip_end(self, turn: str) -> str:
        """Cut off the special tokens and the white space at the end of a turn."""
        while (turn := turn.rstrip()).endswith(self.special):
            turn = turn.removesuffix(next(token for token in self.special if turn.endswith(token)))
        return turn
