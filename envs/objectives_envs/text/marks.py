"""Finding the final answer that a text marks as such."""

import re

_REASONING = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENS = re.compile(rf"<{_REASONING}>|\[THINK\]|<\|channel\|>analysis", re.IGNORECASE)
_CLOSES = re.compile(rf"</{_REASONING}>|\[/THINK\]|<\|channel\|>final<\|message\|>", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_MARKS = [
    re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE),
    re.compile(r"\\boxed +([^\s{$][^\s$]*)"),
    # GSM8K's mark. With words after it and more lines below, it is a Markdown heading.
    re.compile(r"(?<!#)####(?!#)[ \t]*([-+$\d.,/]*\d[.%]?(?=[ \t\r]*\n)|\S[^\n#]*\Z)"),
]


def after_reasoning(text: str) -> str:
    """The text after the last ``</think>``. Reasoning that is never closed is dropped too."""
    return _OPENS.split(_CLOSES.split(text)[-1])[0]


def last_mark(text: str) -> tuple[str, str, str] | None:
    r"""The text before, in and after the last ``\boxed{}``, ``<answer>`` or ``####``. A cut box is empty."""
    text = text.strip()
    found = [(m.start(), m[1], m.end()) for mark in _MARKS for m in mark.finditer(text)]
    opened: list[re.Match[str]] = []
    for brace in _BOX_OR_BRACE.finditer(text):
        if brace[0] == "}" and opened and (box := opened.pop())[0] != "{":
            found.append((box.start(), text[box.end() : brace.start()], brace.end()))
        elif brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
    found += [(box.start(), "", len(text)) for box in opened if box[0] != "{"]
    if not found:
        return None
    start, content, end = max(found)
    return text[:start], content.strip(), text[end:]


def final_answer(text: str) -> str:
    """The marked answer, or else all of `text`."""
    return mark[1] if (mark := last_mark(text)) else text
