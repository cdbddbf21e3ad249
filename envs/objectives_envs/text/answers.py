"""The default reward: whether a completion gives the known answer. Text is compared, and never run."""

import re
from decimal import Decimal

from objectives_envs.text.examples import Prompt

# A minus counts as a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(r"(?:(?<![\w)])[-+])?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_EXPONENT_FORM = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")


def exact_answer(prompt: Prompt, completion: str, answer: str | None) -> float | None:
    """1 if the completion is the answer, or if the answer is a number and the completion's last. Else 0.

    Letter case, spacing and a closing full stop do not count. Without an answer the reward is None.

    Examples:
        >>> exact_answer("What is 3 + 4?", "3 + 4 = 7.", "7.0"), exact_answer("", "7 or 8", "7")
        (1.0, 0.0)
    """
    if answer is None:
        return None
    completion, answer = _plain(completion), _plain(answer)
    numbers = _NUMBER.findall(completion)
    return float(completion == answer or (bool(numbers) and _value(numbers[-1]) == _value(answer)))


def _plain(text: str) -> str:
    return " ".join(text.replace("−", "-").casefold().split()).removesuffix(".")


def _value(text: str) -> Decimal | None:
    if _NUMBER.fullmatch(text) or _EXPONENT_FORM.fullmatch(text):
        return Decimal(text.replace(",", ""))
    return Decimal(text.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(text) else None
