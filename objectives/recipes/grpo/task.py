"""The prompts and the reward that the options name."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator

from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.run import RunError, import_function
from objectives.recipes.run.errors import first_line, note
from objectives_envs.text import (
    DataError,
    Reward,
    RewardError,
    Task,
    exact_answer,
    hold_out,
    read_examples,
    sums,
)


@contextlib.contextmanager
def reporting_task_errors() -> Iterator[None]:
    """Turn what is wrong with the user's data, reward or model into a one-line message."""
    try:
        yield
    except (DataError, RewardError, FloatingPointError) as error:
        raise RunError(first_line(error)) from error


def load_task(config: GRPOConfig) -> Task:
    """The built-in sums, or the user's files."""
    if config.data is None:
        task = sums()
        return Task(task.train, task.held_out[: config.eval_prompts])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paths = [path for path in (config.data, config.eval_data) if path is not None]
        examples, *held_out = (read_examples(path, need_answers=config.reward is None) for path in paths)
    for warning in caught:
        note(str(warning.message))
    if held_out:
        return Task(examples, held_out[0][: config.eval_prompts])
    return hold_out(examples, config.eval_prompts)


def load_reward(name: str | None) -> Reward:
    """Import ``--reward``."""
    if name is None:
        return exact_answer
    reward = import_function(name, "--reward")
    try:
        inspect.signature(reward).bind("prompt", "completion", "answer")
    except (TypeError, ValueError):
        raise RunError(f"--reward {name} must be a function of (prompt, completion, answer).") from None
    return reward
