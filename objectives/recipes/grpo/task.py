"""The prompts and the reward that the options name."""

import contextlib
import hashlib
import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from objectives.recipes.grpo.config import GRPOConfig, RewardName
from objectives.recipes.run import RunError, import_function
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.errors import first_line, note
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
from objectives_envs.text.marks import final_answer
from objectives_envs.text.rewards import Rewards

_BUILT_IN: dict[RewardName, Callable[[], Any]] = {"exact": lambda: exact_answer, "math": MathAnswer}
_RESTORE = "Restore the data that the run began with, or start a new run from its model/ folder."
_GIVEN_AWAY = (
    "the chat ends in an assistant's message that holds the answer, and the model only continues it. "
    "Remove that message, unless it is meant as a prefill."
)
_ALIASES = (
    "the answer is a list, and only the whole list earns a reward. If its items are alternatives, name "
    "one, as in --answer-column answer.0, or use a reward of your own."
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
    examples = _read(config, config.data, ("train",))
    if config.eval_data is None:
        return hold_out(examples, config.eval_prompts)
    return Task(examples, _read(config, config.eval_data, ("validation", "test"))[: config.eval_prompts])


def load_reward(name: RewardName | Sequence[RewardName] | None) -> Rewards:
    """The function that ``--reward`` names, or a list of those that it names."""
    if isinstance(name, str) or callable(name):
        return _load_one(name)
    return exact_answer if name is None else [_load_one(each) for each in name]


def digest(examples: Sequence[Example]) -> str:
    """Of all that training can see. It does not depend on how the file was saved."""
    found = hashlib.sha256()
    for example in examples:
        row = [example.prompt, example.answer, example.columns]
        found.update(json.dumps(row, sort_keys=True, default=lambda value: type(value).__name__).encode())
    return found.hexdigest()


def check_digest(config: GRPOConfig, saved: Mapping[str, Any], found: str) -> None:
    """Refuse other data than a checkpoint's, whose place in it would mean nothing. Old ones record none."""
    if saved.get("data", found) != found:
        where = "the built-in task" if config.data is None else f"--data {config.data}"
        raise RunError(f"{where} is not the data that the run was trained on. {_RESTORE}")


def check_held_out(config: GRPOConfig, task: Task, folder: Path) -> None:
    """Refuse other held-out prompts than the run began with: it may have trained on them."""

    def words(prompt: object) -> list[str]:
        return re.findall(r"\w+", str(prompt))

    answers_before = folder / "answers_before.jsonl"
    if not any(folder.glob("checkpoint*.pt")):  # nothing was trained that the run could keep
        return
    try:
        before = [json.loads(line)["prompt"] for line in answers_before.read_bytes().splitlines()]
    except (OSError, ValueError, KeyError):  # the file is a report, which its owner may delete or edit
        return
    if list(map(words, before)) != [words(example.prompt) for example in task.held_out]:
        edited_options(config, require_checkpoint(folder).get("options", {}))  # names one that is the cause
        where = f"--data {config.data}" if config.eval_data is None else f"--eval-data {config.eval_data}"
        raise RunError(
            f"{where} has changed: the held-out prompts are not those in {answers_before}. {_RESTORE}"
        )


def _read(config: GRPOConfig, path: Path, splits: Sequence[str]) -> list[Example]:
    uses_built_in = config.reward is None or any(name in tuple(_BUILT_IN) for name in config.reward_names)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        examples = read_examples(
            path,
            need_answers=uses_built_in and config.teacher is None,
            prompt_column=config.prompt_column,
            answer_column=config.answer_column,
            splits=splits,
        )
    for warning in caught:
        note(str(warning.message))
    _warn_of(examples, _gives_the_answer_away, _GIVEN_AWAY)
    if uses_built_in:
        _warn_of(examples, _has_aliases, _ALIASES)
    return examples


def _warn_of(examples: list[Example], is_doubtful: Callable[[Example], bool], doubt: str) -> None:
    if found := list(filter(is_doubtful, examples)):
        note(f"warning: {found[0].place} ({len(found)} of {len(examples)} rows): {doubt}")


def _gives_the_answer_away(example: Example) -> bool:
    last = {} if isinstance(example.prompt, str) else example.prompt[-1]
    if last.get("role") != "assistant" or example.answer is None:
        return False
    known = re.escape(final_answer(example.answer).strip())
    return bool(re.search(rf"(?<!\w){known}(?!\w)", last["content"], re.IGNORECASE))


def _has_aliases(example: Example) -> bool:
    is_list = isinstance(example.stored_answer, list)
    return is_list or bool(re.match(r"""\[\s*['"]""", example.answer or ""))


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
