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


def marked_answer(text: str) -> str | None:
    r"""The content of the last ``\boxed{}`` or ``<answer>``, or what follows the last ``####``, or None."""
    text = text.strip()
    found = [(match.start(1), match[1]) for mark in _MARKS for match in mark.finditer(text)]
    opened: list[int | None] = []
    for brace in _BOX_OR_BRACE.finditer(text):
        if brace[0] == "}" and opened and (start := opened.pop()) is not None:
            found.append((start, text[start : brace.start()]))
        elif brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(None if brace[0] == "{" else brace.end())
    return max(found)[1].strip() if found else None


def final_answer(text: str) -> str:
    """The marked answer, or else all of `text`."""
    marked = marked_answer(text)
    return text if marked is None else marked
