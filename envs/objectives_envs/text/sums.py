"""The built-in task: sums of two numbers from 1 to 20, asked in four ways."""

import itertools
import random

from objectives_envs.text.examples import Example, Task

_WORDINGS = ("What is {} + {}?", "Add {} and {}.", "What is the sum of {} and {}?", "Calculate {} + {}.")
_HELD_OUT_PAIRS = 64


def sums() -> Task:
    """Return the built-in task, which asks for the sum of two numbers from 1 to 20.

    It has 1,088 prompts to train on and 128 to evaluate on. No held-out pair of numbers occurs in training,
    in either order.

    Returns:
        A `Task`.

    Examples:
        >>> task = sums()
        >>> len(task.train), len(task.held_out)
        (1088, 128)
    """
    numbers = range(1, 21)  # without 0, or repeating the question could pass for an answer
    unseen = random.Random(0).sample(list(itertools.combinations(numbers, 2)), _HELD_OUT_PAIRS)
    unseen += [(b, a) for a, b in unseen]
    seen = [pair for pair in itertools.product(numbers, repeat=2) if pair not in unseen]
    return Task(
        train=[_ask(wording, *pair) for pair in seen for wording in _WORDINGS],
        held_out=[_ask(wording, *pair) for pair, wording in zip(unseen, itertools.cycle(_WORDINGS))],
    )


def _ask(wording: str, a: int, b: int) -> Example:
    return Example(wording.format(a, b), str(a + b))
