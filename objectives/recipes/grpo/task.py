"""The prompts and the reward that the options name."""

import contextlib
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from objectives.recipes.grpo.config import GRPOConfig, RewardName
from objectives.recipes.run import RunError, import_function
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.errors import first_line
from objectives.recipes.run.restoring import edited_options
from objectives_envs.text import (
    DataError,
    Example,
    MathAnswer,
    RewardError,
    Task,
    exact_answer,
    hold_out,
    read_examples,
    sums,
)
from objectives_envs.text.answers import check_answers
from objectives_envs.text.marks import final_answer
from objectives_envs.text.prompts import check_single_turn
from objectives_envs.text.rewards import Rewards

_BUILT_IN: dict[RewardName, Callable[[], Any]] = {"exact": lambda: exact_answer, "math": MathAnswer}
_RESTORE = "Restore the data that the run began with, or start a new run from its model/ folder."


@contextlib.contextmanager
def reporting_task_errors() -> Iterator[None]:
    """Turn an error in the user's data, reward or model into a `RunError`, which has no traceback."""
    try:
        yield
    except (DataError, RewardError, FloatingPointError) as error:
        raise RunError(first_line(error)) from error


def load_task(config: GRPOConfig, *, any_eval_data: bool = False) -> Task:
    """Return the prompts to train and to evaluate on: the built-in sums, or those of ``--data``.

    A new run refuses data that it cannot learn from or measure with. A run that has a checkpoint must keep
    its held-out prompts. With `any_eval_data` it may be measured on another ``--eval-data``.
    """
    uses_built_in = config.reward is None or any(name in tuple(_BUILT_IN) for name in config.reward_names)
    need_answers = uses_built_in and config.teacher is None
    read = functools.partial(
        read_examples,
        need_answers=need_answers,
        prompt_column=config.prompt_column,
        answer_column=config.answer_column,
        encoding=config.encoding,
    )
    if config.data is None:
        task = sums()
    elif config.eval_data is None:
        task = hold_out(read(config.data, splits=["train"]), config.eval_prompts)
    else:
        task = Task(
            read(config.data, splits=["train"]),
            read(
                config.eval_data,
                splits=["validation", "test"],
                encoding=config.eval_encoding or config.encoding,
            ),
        )
    task = Task(task.train, task.held_out[: config.eval_prompts])

    if config.out is None or not any(config.out.glob("checkpoint*.pt")):
        check_single_turn([*task.train, *task.held_out])
        if need_answers:
            check_answers([*task.train, *task.held_out])
        if not config.prefill:
            _refuse_finished_chats(task.train)
            _refuse_finished_chats(task.held_out)
        if config.eval_data is not None:
            _refuse_overlap(task)
    elif not (any_eval_data and config.eval_data):
        _check_held_out(config, task, config.out)
    return task


def load_reward(name: RewardName | Sequence[RewardName] | None) -> Rewards:
    """Return the function that ``--reward`` names, or a list of them if it names several."""
    if isinstance(name, str) or callable(name):
        return _load_one(name)
    return exact_answer if name is None else [_load_one(each) for each in name]


def digest(examples: Sequence[Example]) -> str:
    """Hash all that training can see of the examples. How their file was saved makes no difference."""
    found = hashlib.sha256()
    for example in examples:
        row = [example.prompt, example.answer, example.columns]
        found.update(json.dumps(row, sort_keys=True, default=lambda value: type(value).__name__).encode())
    return found.hexdigest()


def check_digest(config: GRPOConfig, saved: str | None, found: str) -> None:
    """Refuse data that differs from a checkpoint's. `saved` is None if the checkpoint does not tell."""
    if saved not in (None, found):
        where = "the built-in task" if config.data is None else f"--data {config.data}"
        raise RunError(f"{where} is not the data that the run was trained on. {_RESTORE}")


def _check_held_out(config: GRPOConfig, task: Task, folder: Path) -> None:
    """Refuse held-out prompts that the run did not begin with, since it may have trained on them."""

    def words(prompt: object) -> list[str]:
        return re.findall(r"\w+", re.sub(r"'[^']*': None", "", str(prompt)))  # a null adds nothing

    answers_before = folder / "answers_before.jsonl"
    try:
        before = [json.loads(line)["prompt"] for line in answers_before.read_bytes().splitlines()]
    except (OSError, ValueError, KeyError):  # the file is a report, which its owner may delete or edit
        return
    if list(map(words, before)) != [words(example.prompt) for example in task.held_out]:
        edited_options(config, require_checkpoint(folder)["options"])  # names one that is the cause
        where = f"--data {config.data}" if config.eval_data is None else f"--eval-data {config.eval_data}"
        raise RunError(
            f"{where} has changed: the held-out prompts are not those in {answers_before}. {_RESTORE}"
        )


def _refuse_finished_chats(examples: Sequence[Example]) -> None:
    """Refuse chats that end in the assistant's message, unless all end in the same unfinished sentence."""
    endings = [_assistant_ending(example) for example in examples]
    if not any(endings):
        return
    first = next(example for example, ending in zip(examples, endings, strict=True) if ending)
    is_shared = len(set(endings)) == 1 and not re.search(r"[.!?。\d]$", endings[0])
    if not is_shared or all(_holds_answer(endings[0], example) for example in examples):
        raise DataError(
            f"{first.place}: the chat ends in an assistant's message, {_assistant_ending(first)[-60:]!r}, "
            "which may be a finished answer. The model would only be trained on what it adds to that. "
            "Remove the message, or pass --prefill if the model is to continue it."
        )


def _assistant_ending(example: Example) -> str:
    last = {} if isinstance(example.prompt, str) else example.prompt[-1]
    if last.get("role") != "assistant":
        return ""
    return f"{last['content'].strip()} (a tool call)." if last.get("tool_calls") else last["content"].strip()


def _holds_answer(text: str, example: Example) -> bool:
    if example.answer is None:
        return False
    known = re.escape(final_answer(example.answer).strip())
    return bool(re.search(rf"(?<!\w){known}(?!\w)", text, re.IGNORECASE))


def _refuse_overlap(task: Task) -> None:
    trained = {_wording(example): example for example in reversed(task.train)}
    if repeated := [example for example in task.held_out if _wording(example) in trained]:
        raise DataError(
            f"--eval-data overlaps --data in {len(repeated)} of the {len(task.held_out)} prompts to evaluate "
            f"on: {repeated[0].place} is also at {trained[_wording(repeated[0])].place}. Remove them from "
            "one file, or leave out --eval-data to keep some prompts of --data out of training."
        )


def _wording(example: Example) -> str:
    """The prompt's words, the same for text and for a chat, in any letter case and with any spacing."""
    prompt = example.prompt
    text = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    return " ".join(text.casefold().split())


def _load_one(name: RewardName) -> Callable[..., Any]:
    if isinstance(name, str) and name in _BUILT_IN:
        return _BUILT_IN[name]()
    reward = import_function(name, "--reward") if isinstance(name, str) else name
    with contextlib.suppress(TypeError, ValueError):  # the environment refuses what has no signature
        kinds = [parameter.kind for parameter in inspect.signature(reward).parameters.values()]
        if kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]:
            raise RunError(
                f"--reward {name} takes (*args, **kwargs), which does not tell how to call it. Name its "
                "arguments, as in (prompt, completion, answer), or give its decorator functools.wraps."
            )
    return reward
