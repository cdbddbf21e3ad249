"""Prompts with their answers, and their split into training and evaluation."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Prompt = str | list[dict[str, str]]
"""A user's message, or a chat: messages that each have a `role` and a `content`."""


class DataError(ValueError):
    """Examples that cannot be used. The message says where they are and what to change."""


@dataclass(frozen=True)
class Example:
    """A prompt, and its answer if one is known.

    `source` says where the example came from, for error messages. `columns` holds the whole row, and
    `stored_answer` the answer before it became text. Rewards written for TRL or verl receive these two.

    Examples:
        >>> Example("What is 3 + 4?", "7").answer
        '7'
    """

    prompt: Prompt
    answer: str | None = None
    source: str = field(default="", compare=False)
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    stored_answer: Any = field(default=None, compare=False, repr=False)

    @property
    def place(self) -> str:
        """How a message names this example."""
        return self.source or f"the prompt {str(self.prompt)[:40]!r}"


@dataclass(frozen=True)
class Task:
    """Examples to train on, and others to evaluate on.

    Examples:
        >>> len(Task([Example("1 + 1?", "2")], held_out=[Example("1 + 2?", "3")]).held_out)
        1
    """

    train: Sequence[Example]
    held_out: Sequence[Example]


def hold_out(examples: Sequence[Example], count: int) -> Task:
    """Keep `count` different prompts out of training, to evaluate on.

    At most a fifth of the prompts are held out. Every repeat of such a prompt leaves training too.
    The choice is random, but the same on every call.

    Returns:
        A `Task`.

    Examples:
        >>> task = hold_out([Example(f"{n} + 1?") for n in range(10)], 128)
        >>> len(task.train), len(task.held_out)
        (8, 2)
    """
    by_prompt = {str(example.prompt): example for example in examples}
    if len(by_prompt) < 2:
        raise DataError("two different prompts are needed, one to train on and one to evaluate on.")
    kept_out = random.Random(0).sample(list(by_prompt), min(count, max(len(by_prompt) // 5, 1)))
    unseen = set(kept_out)
    train = [example for example in examples if str(example.prompt) not in unseen]
    return Task(train, [by_prompt[prompt] for prompt in kept_out])
