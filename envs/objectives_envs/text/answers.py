"""The default reward: whether a completion gives the known answer. Text is compared, and never run."""

import re
from decimal import Decimal

from objectives_envs.text.examples import Prompt
from objectives_envs.text.marks import final_answer

# A minus counts as a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(r"(?:(?<![\w)}])[-+])?(?:\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\d))?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d{1,3})?")

# What makes a number a piece of a larger expression, when it stands just before it or just after it.
_OPERATOR = r"(?:[-+*/^×÷·±–]|\\(?:times|cdot|div|pm|over|choose)\b)"
_VARIABLE = r"(?:[bcdeijknpqruvxyzπθ]\b|\\(?!text|mathrm|q?quad|end|circ|newline|approx)[a-z])"
_PIECE_BEFORE = re.compile(
    rf"""(?:
        (?:[\d)}}\]π!]|\b[a-z]|\\pi)\ ?(?:{_OPERATOR}|(?<=\d)\*\*|(?<=\ )[<>≤≥x](?=\ ))\ ?[(\[]?
      | (?:[\^√∛±{{]|\w_|\b(?:sqrt|log|ln|sin|cos|tan|mod)|\\[lg]eq?|\\pm|\\frac)\ ?\(?
      | [\w)]\( | [a-z] | \d: | [(\[{{][-\d.,\ ]*,\ ?
    )\Z""",
    re.VERBOSE,
)
_PIECE_AFTER = re.compile(
    rf"""{_VARIABLE} | [}}²³⁰¹⁴-⁹¼-¾√] | \(\w
      | \ ?(?: \^ | \\(?:pi|sqrt|frac) | \+$ | {_OPERATOR}\ ?{_VARIABLE}(?!\ [a-z]{{2}}) )""",
    re.VERBOSE,
)

_SPELLINGS = {"−": "-", "{,}": ",", r"\!": "", r"\,": "", r"\$": "", r"\%": "%", r"\dfrac": r"\frac"}
_SPELLINGS |= {r"\tfrac": r"\frac", r"^\circ": "°", r"^{\circ}": "°", r"\left": "", r"\right": "", "$": ""}
_STYLED = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\s*\{([^{}]*)\}")


def exact_answer(prompt: Prompt, completion: str, answer: str | None) -> float | None:
    r"""1 if the completion is the answer, or if the answer is a number and the completion's last. Else 0.

    Where either marks its final answer, with ``\boxed{}``, ``<answer>`` or ``####``, only that is read.
    A piece of a larger expression is no number. Letter case, spacing and a closing full stop do not count.
    Without an answer the reward is None.

    Examples:
        >>> exact_answer("What is 3 + 4?", "3 + 4 = 7.", "7.0"), exact_answer("", "7 or 8", "7")
        (1.0, 0.0)
        >>> exact_answer("", r"\boxed{18}, in 2 steps", "9 + 9\n#### 18"), exact_answer("", "1/2", "2")
        (1.0, 0.0)
    """
    if answer is None:
        return None
    completion, answer = _plain(final_answer(completion)), _plain(final_answer(answer))
    if answer and _without_spacing(completion) == _without_spacing(answer):
        return 1.0
    value = _value(answer.removesuffix("°"))
    return float(value is not None and value == _last_number(completion))


def _plain(text: str) -> str:
    text = _STYLED.sub(r" \1 ", text.casefold())
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines()).removesuffix(".").strip()


def _without_spacing(text: str) -> str:
    return re.sub(r" ?([^\w .,]) ?|(?<=,) (?!\d{3}\b)", r"\1", " ".join(text.split()))


def _last_number(text: str) -> Decimal | None:
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    start, end = numbers[-1].span()
    if _PIECE_BEFORE.search(text, max(start - 40, 0), start) or _PIECE_AFTER.match(text, end):
        return None
    return _value(numbers[-1][0])


def _value(text: str) -> Decimal | None:
    if _THOUSANDS.fullmatch(text):
        return Decimal(text.replace(",", ""))
    return Decimal(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None
