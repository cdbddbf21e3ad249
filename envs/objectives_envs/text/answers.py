"""The default reward: whether a completion gives the known answer. Text is compared, and never run."""

import re
from collections.abc import Iterable
from decimal import Decimal

from objectives_envs.text._columns import parsed
from objectives_envs.text.examples import DataError, Example, Prompt
from objectives_envs.text.marks import final_answer, marked_answer

# A minus counts as a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(r"(?:(?<![\w)}])[-+])?(?:\d+(?:[.,/]\d+)*|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\d))?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d{1,3})?")
_FRACTION = re.compile(r"-?\d+/\d+")

# What makes a number a piece of a larger expression, when it stands just before it or just after it.
_OPERATOR = r"(?:[-+*/^×÷·±]|\\(?:times|cdot|div|pm|over|choose)\b)"
_VARIABLE = r"(?:[bcdeijknpqruvxyzπθ]\b|\\(?!text|mathrm|q?quad|end|circ|newline|approx)[a-z])"
_PIECE_BEFORE = re.compile(
    rf"""(?:
        (?:[\d)}}\]π!]|\b[a-z]|\\pi)\ ?(?:{_OPERATOR}|(?<=\d)\*\*|(?<=\ )[<>≤≥x](?=\ ))\ ?[(\[]?
      | (?:[\^√∛±≠{{]|[!<>]=|\w_|\b(?:sqrt|log|ln|sin|cos|tan|mod)|\\[lgn]eq?|\\pm|\\frac)\ ?\(?
      | [-\w)]\( | [a-z] | \d: | [(\[{{][-\d.,\ ]*,\ ?
    )\Z""",
    re.VERBOSE,
)
_PIECE_AFTER = re.compile(
    rf"""{_VARIABLE} | [}}²³⁰¹⁴-⁹¼-¾√] | \(\w
      | \ ?(?: \^ | \\(?:pi|sqrt|frac) | \+$ | {_OPERATOR}\ ?{_VARIABLE}(?!\ [a-z]{{2}}) )""",
    re.VERBOSE,
)
# A marked answer holds nothing but the result, so these signs anywhere in it make it a formula.
_FORMULA = re.compile(r"[=<>≠≤≥|+πθ]|\b[nxyz]\b|\A\d+!|\\(?!text|math[rb]|q?quad|circ|approx|displays)[a-z]")
_LEFT_SIDE = re.compile(r"\A[^=]*[^=<>!]=(?:[-+*/×\d. ()]+=)*")

_SPELLINGS = {"−": "-", "–": "-", "{,}": ",", r"\!": "", r"\,": "", r"\$": "", r"\%": "%"}
_SPELLINGS |= {r"\dfrac": r"\frac"}
_SPELLINGS |= {r"\tfrac": r"\frac", r"^\circ": "°", r"^{\circ}": "°", r"\left": "", r"\right": "", "$": ""}
_STYLED = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\s*\{([^{}]*)\}")
_SPACED_THOUSANDS = re.compile(r"(?<![\w.,/^])[1-9]\d{0,2}(?: \d{3}(?!\d))+")
_LATEX_FRACTION = re.compile(r"(?<![\d^])\\frac\{(\d+)\}\{(\d+)\}(?![\d^])")
_UNIT_POWER = re.compile(
    r"((?<=\d )m|/s|(?<![a-z\\])(?:[ckm]m|ft|yd|in|units?|inches|feet|[a-z]{0,5}meters?))"
    r" ?\^(?:[23]|\{[23]\})"
)


def exact_answer(prompt: Prompt, completion: str, answer: str | None) -> float | None:
    r"""1 if the completion is the answer, or if the answer is a number and the completion's last. Else 0.

    Where either marks its final answer, with ``\boxed{}``, ``<answer>`` or ``####``, only that is read.
    A piece of a larger expression or of a marked list is no number. Letter case, spacing and a closing
    full stop do not count. Without an answer the reward is None.

    Examples:
        >>> exact_answer("What is 3 + 4?", "3 + 4 = 7.", "7.0"), exact_answer("", "7 or 8", "7")
        (1.0, 0.0)
        >>> exact_answer("", r"\boxed{18}, in 2 steps", "9 + 9\n#### 18"), exact_answer("", "1/2", "2")
        (1.0, 0.0)
    """
    if answer is None:
        return None
    read = _last_number if marked_answer(completion) is None else _only_number
    completion, answer = plain(final_answer(completion)), plain(final_answer(answer))
    if answer and _without_spacing(completion) == _without_spacing(answer):
        return 1.0
    value = _value(answer.removesuffix("°"))
    return float(value is not None and value == read(completion))


def plain(text: str) -> str:
    """`text` in lower case, with one spelling for what has several."""
    text = _STYLED.sub(r" \1 ", text.casefold())
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = "\n".join(" ".join(line.split()) for line in text.strip().splitlines())
    text = _SPACED_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), text)
    text = _UNIT_POWER.sub(lambda unit: unit[1] + ("²" if "2" in unit[0] else "³"), text)
    return _LATEX_FRACTION.sub(r"\1/\2", text).removesuffix(".").strip()


def _without_spacing(text: str) -> str:
    return re.sub(r" ?([^\w .,]) ?|(?<=,) (?!\d{3}\b)", r"\1", " ".join(text.split()))


def _only_number(marked: str) -> Decimal | str | None:
    result = re.sub(r"\A- ", "-", _LEFT_SIDE.sub("", marked).strip())
    rest, count = _NUMBER.subn("0", result)  # without the number's own signs
    return None if count > 1 or _FORMULA.search(rest) else _last_number(result)


def _last_number(text: str) -> Decimal | str | None:
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    start, end = numbers[-1].span()
    if _PIECE_BEFORE.search(text, max(start - 40, 0), start) or _PIECE_AFTER.match(text, end):
        return None
    is_mixed = "/" in numbers[-1][0] and re.fullmatch(r"\d ", text[max(start - 2, 0) : start])
    return None if is_mixed else _value(numbers[-1][0])


def _value(text: str) -> Decimal | str | None:
    if _FRACTION.fullmatch(text):
        return text  # not its value, or 6/2 would pass for the answer to "What is 6/2?"
    if _THOUSANDS.fullmatch(text):
        return Decimal(text.replace(",", ""))
    return Decimal(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None


def check_answers(examples: Iterable[Example]) -> None:
    """Refuse an answer that lists several texts, since they may be alternatives or parts of one answer."""
    for example in examples:
        stored = parsed(example.answer)
        lists = stored.values() if isinstance(stored, dict) else [stored]
        if any(type(items) is list and len(items) > 1 and {*map(type, items)} == {str} for items in lists):
            raise DataError(
                f"{example.place}: the answer lists several texts, which may be alternatives or its parts. "
                "Name one, as in --answer-column answer.0, join them into one, or use your own reward."
            )
