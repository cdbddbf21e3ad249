"""From a row of any file to an example: the choice of columns, and what they may hold."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from objectives_envs.text.examples import Example, Prompt

_PROMPT_NAMES = ("prompt", "question", "problem", "messages")
_ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "solution")
_ABSENT = object()
_SPREADSHEET_ERROR = re.compile(
    r"#(?:N/A|NAME\?|ERROR!|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|#{2,})|Err:5\d\d"
)
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content)['"]\s*:""")
# The end of an item, and the gap that numpy leaves before the next in place of a comma.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""")


class Row(NamedTuple):
    """`is_flat` says that the format has no lists or objects, so that a cell may hold them as text."""

    place: str
    fields: list[tuple[str, Any]]
    is_flat: bool = False


class BadRow(Exception):
    def __init__(self, place: str, problem: str) -> None:
        self.place, self.problem = place, problem


class Spelled(float):
    """A number from JSON, which remembers how it was written."""

    def __init__(self, text: Any) -> None:
        self.text = str(text)


class Columns:
    """The names under which to look for a prompt and an answer, in order. A dot reaches into an object."""

    def __init__(self, prompt: str | None, answer: str | None, *, need_answers: bool) -> None:
        self._prompts = _PROMPT_NAMES if prompt is None else (_name(prompt),)
        self._answers = _ANSWER_NAMES if answer is None else (_name(answer),)
        self._need_answers, self._answer_is_named = need_answers, answer is not None
        self.no_header = (
            f'no column is named "{self._prompts[0]}". Start the file with a header such as '
            "prompt,answer, or name the column with --prompt-column."
        )

    def names_a_prompt(self, names: Iterable[str]) -> bool:
        return any(_leads_to(name, self._prompts) for name in names)

    def reads(self, name: str) -> bool:
        return _leads_to(name, (*self._prompts, *self._answers))

    def prompt_in(self, fields: Mapping[str, Any]) -> Any:
        """What stands under the prompt's name, or under its first part."""
        return next(v for path in self._prompts for name, v in fields.items() if _leads_to(name, [path]))

    def example(self, row: Row, source: str) -> Example:
        prompt, answer = _find(row, self._prompts), _find(row, self._answers)
        found = f"The row has the fields {[name for name, _ in row.fields]}."
        if _is_blank(prompt):
            problem = f'"{self._prompts[0]}" is missing or empty. {found} --prompt-column names another.'
            raise BadRow(row.place, problem)
        if _is_blank(answer):
            if self._need_answers:
                advice = "Add it, name another with --answer-column, or use a reward of your own."
                raise BadRow(row.place, f'"{self._answers[0]}" is missing or empty. {found} {advice}')
            answer = None
        if row.is_flat:
            prompt, answer = (
                _chat_or_text(_checked(prompt, row.place), row.place),
                _checked(answer, row.place),
            )
        prompt = _prompt(prompt, row.place)
        text = None if answer is None else _text(answer)
        return Example(prompt, text, source, columns=dict(row.fields), stored_answer=answer)

    def check_answers(self, examples: list[Example]) -> None:
        """A reward of one's own needs no answers, but a misspelt column must not pass for none."""
        if self._answer_is_named and all(example.answer is None for example in examples):
            names = list(examples[0].columns)
            raise BadRow("all rows", f'"{self._answers[0]}" is missing or empty. The fields are {names}.')


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _name(text: str) -> str:
    return text.strip().casefold()


def _leads_to(name: str, paths: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{_name(name)}.") for path in paths)


def _find(row: Row, paths: Iterable[str]) -> Any:
    """The value at the first of `paths` that the row has, or None."""
    found = (_reach(row, row.fields, path) for path in paths)
    return next((value for value in found if value is not _ABSENT), None)


def _reach(row: Row, fields: Iterable[tuple[Any, Any]], path: str) -> Any:
    matches = [(_name(str(name)), value) for name, value in fields if _leads_to(str(name), [path])]
    if not matches:
        return _ABSENT
    name, value = max(matches, key=lambda match: len(match[0]))
    if sum(other == name for other, _ in matches) > 1:
        raise BadRow(row.place, f'there are two fields named "{name}". Rename one.')
    if name == path:
        return value
    value = _parsed(value)
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return _reach(row, inner, path[len(name) + 1 :])


def _parsed(cell: Any) -> Any:
    """A list or an object that a cell holds as JSON, or as pandas or numpy writes it. No code is run."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _literal):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def _literal(text: str) -> Any:
    return ast.literal_eval(_ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), text))


def _checked(cell: Any, place: str) -> Any:
    if isinstance(cell, str) and _SPREADSHEET_ERROR.fullmatch(cell):
        raise BadRow(place, f"{cell} is a spreadsheet's error. Mend that cell, or remove the row.")
    return cell


def _chat_or_text(cell: Any, place: str) -> Any:
    if is_chat(parsed := _parsed(cell)):
        return parsed
    if isinstance(cell, str) and _CHAT_START.match(cell) and cell.rstrip().endswith("]"):
        raise BadRow(
            place, '"prompt" looks like a chat, but cannot be read. Save it as JSON Lines or Parquet.'
        )
    return cell


def _prompt(value: Any, place: str) -> Prompt:
    if is_chat(value):
        # A table fills in None where only other messages have a field.
        messages = [{name: v for name, v in message.items() if v is not None} for message in value]
        value = [{**message, "content": _content(message, place)} for message in messages]
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        value = _text(value)
    else:
        problem = '"prompt" must be text, or a list of messages that each have a "role" and a "content".'
        raise BadRow(place, problem)
    if re.search("[\ud800-\udfff]", _text(value)):
        raise BadRow(place, '"prompt" holds half of a character, such as an emoji that was cut in two.')
    return value


def _content(message: dict[str, Any], place: str) -> str:
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise BadRow(place, 'a part of a "content" is not text. Images and sounds cannot be trained on.')
        content = "".join(map(str, texts))
    if not isinstance(content, str | int | float) or not isinstance(message.get("role"), str):
        raise BadRow(place, 'each message of a "prompt" must have a "role" and a "content" of text.')
    return _text(content)


def _text(value: Any) -> str:
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, bool | list | dict):
        return json.dumps(
            value, ensure_ascii=False, default=lambda v: float(v) if isinstance(v, Decimal) else str(v)
        )
    return str(value)


def _is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or value == [] or is_nan or (isinstance(value, str) and not value.strip())
