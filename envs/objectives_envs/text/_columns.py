"""From a row of any file to an example: the choice of columns, and what they may hold."""

import ast
import contextlib
import json
import re
from decimal import Decimal
from typing import Any

from objectives_envs.text.examples import DataError, Example

# The end of an item, and the gap that numpy leaves before the next in place of a comma.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content)['"]\s*:.*\]\s*""", re.DOTALL)


class Spelled(float):
    def __init__(self, text: Any) -> None:
        self.text = str(text)  # so that the answer 0.10 in JSON does not become 0.1


def to_example(place: str, row: Any, prompts: list[str], answers: list[str], is_table: bool) -> Example:
    prompt, answer = find(place, row, prompts), find(place, row, answers)
    prompt = chat if is_table and is_chat(chat := parsed(prompt)) else prompt
    if prompt is None or not isinstance(row, dict):
        raise DataError(f'{place}: "{prompts[0]}" is missing or empty in {row!r:.200}. See --prompt-column.')
    # A table pads each object with the keys of other rows. Removing them also checks the depth.
    nested = {key: _without_nulls(place, v) for key, v in row.items() if type(v) in (list, dict)}
    row |= {key: v for key, v in nested.items() if is_table and key in ("tools", "chat_template_kwargs")}
    if is_chat(prompt):
        prompt = [_message(place, each) for each in (_without_nulls(place, prompt) if is_table else prompt)]
    elif type(prompt) in (bool, list, dict, bytes) or (is_table and _CHAT.fullmatch(str(prompt))):
        raise DataError(f'{place}: "prompt" must be text, or a chat: a JSON list of messages with a "role".')
    if _HALF_CHARACTER.search(text := _text(prompt)):
        raise DataError(f'{place}: "prompt" holds half of a character, such as an emoji that was cut in two.')
    known = None if answer is None else _text(answer)
    return Example(prompt if type(prompt) is list else text, known, place, columns=row, stored_answer=answer)


def find(place: str, row: Any, paths: list[str]) -> Any:
    """The value at the first of `paths` that exists, or None if that is blank."""
    for path in paths:
        if len(values := _values_at(row, path)) > 1:
            raise DataError(f'{place}: there are two fields named "{path}". Rename one.')
        for v in values:
            return None if v == [] or v != v or (type(v) is str and not v.strip()) else v
    return None


def _values_at(fields: Any, path: str) -> list[Any]:
    """Names match in any letter case, and a dot reaches into a value."""
    items = enumerate(fields) if type(fields) is list else fields.items() if type(fields) is dict else ()
    found = []
    for key, value in items:
        if (name := str(key).strip().casefold()) == path:
            found.append(value)
        elif "." in path and path.startswith(f"{name}."):
            found += _values_at(parsed(value), path.removeprefix(f"{name}."))
    return found


def parsed(cell: Any) -> Any:
    """A list or an object that a cell holds as JSON, or as pandas or numpy writes it. No code is run."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), cell.strip()))
    return cell


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _without_nulls(place: str, value: Any, depth: int = 1) -> Any:
    if depth > 100:
        raise DataError(f"{place}: lists and objects are nested over the limit of 100 deep.")
    if isinstance(value, dict):
        return {key: _without_nulls(place, v, depth + 1) for key, v in value.items() if v is not None}
    return [_without_nulls(place, v, depth + 1) for v in value] if isinstance(value, list) else value


def _message(place: str, message: dict[str, Any]) -> dict[str, Any]:
    content = "" if message.get("tool_calls") and not message.get("content") else message.get("content")
    parts = [p.get("text") if type(p) is dict else p for p in content] if type(content) is list else [content]
    if not isinstance(message.get("role"), str) or not all(isinstance(p, str | int | float) for p in parts):
        raise DataError(f'{place}: a "role" or a "content" is not text. Images and sounds cannot be used.')
    return {key: v for key, v in message.items() if v is not None} | {"content": "".join(map(_text, parts))}


def _text(value: Any) -> str:
    if not isinstance(value, (bool, list, dict)):
        return value.text if isinstance(value, Spelled) else str(value)
    return json.dumps(value, ensure_ascii=False, default=lambda v: float(v) if type(v) is Decimal else str(v))
