"""The default reward: whether a completion gives the known answer. Text is compared, and never run."""

from collections.abc import Callable, Iterable

from objectives_envs.text._columns import parsed
from objectives_envs.text._finding import Result, known_result
from objectives_envs.text._notation import plain, same_text
from objectives_envs.text._stating import stated_result
from objectives_envs.text.examples import DataError, Example, Prompt
from objectives_envs.text.marks import after_reasoning, final_answer


def exact_answer(prompt: Prompt, completion: str, answer: str | None) -> float | None:
    r"""Return 1 if the completion gives the answer, as the same text or the same number, and otherwise 0.

    Only what follows ``</think>`` is read. If that marks its result with ``\boxed{}``, ``<answer>`` or
    ``####``, the last mark is judged, and otherwise what follows "the answer is", or the last number. Where
    both sides name a unit, the units must agree. Without an answer the reward is None.

    Examples:
        >>> exact_answer("What is 3 + 4?", "3 + 4 = 7.", "7.0"), exact_answer("", "7 or 8", "8")
        (1.0, 0.0)
        >>> exact_answer("", r"\boxed{18}, in 2 steps", "9 + 9\n#### 18"), exact_answer("", "1/2", "2")
        (1.0, 0.0)
    """
    return None if answer is None else float(is_right(completion, answer, same_number))


def is_right(completion: str, answer: str, same_value: Callable[[Result, Result], bool]) -> bool:
    """Find the result in both texts. It is right if the text is the same, or the unit and the value are."""
    if isinstance(items := parsed(answer), list) and len(items) == 1 and type(items[0]) in (str, int, float):
        if same_text(plain(final_answer(after_reasoning(completion))), plain(answer)):
            return True
        answer = str(items[0])
    known = known_result(final_answer(answer))
    spellings, given = stated_result(after_reasoning(completion), wants_number=known.number is not None)
    if not given.agrees_in_unit(known):
        return False
    if any(same_text(each, known.written) for each in (*spellings, given.written)):
        return True
    wants_solution = len(known.sides) == 1 or (known.number is not None and not known.is_unsolved)
    return not (given.is_unsolved and wants_solution) and same_value(given, known)


def same_number(given: Result, known: Result) -> bool:
    """A fraction equals only the same fraction, or 6/2 would pass as the answer to "What is 6/2?"."""
    if len(known.sides) > 1:
        return False
    if known.number is not None:
        return given.number == known.number
    return given.scale == known.scale and same_text(given.sides[-1], known.formula)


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
