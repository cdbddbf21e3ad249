"""Calling reward functions, whether they were written for this package, for TRL or for verl."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from objectives_envs.text.examples import Example, Prompt

Reward = Callable[[Prompt, str, str | None], SupportsFloat | None]
"""`reward(prompt, completion, answer)` gives a number, or None or NaN where it cannot judge."""

Rewards = Callable[..., Any] | Sequence[Callable[..., Any]]
"""A `Reward`, a function written for TRL or verl, or several of these."""

_OURS = ("prompt", "completion", "answer")
_TRL_EXTRAS = ("trainer_state", "log_extra", "log_metric")
_ALSO_CALLED = {"question": "prompt", "response": "completion", "ground_truth": "answer", "data_source": ""}
_SIGNATURES = (
    "must be a function of (prompt, completion, answer), or take `completions` as for TRL, "
    "or `solution_str` as for verl"
)


class RewardError(RuntimeError):
    """The reward function failed, or returned something that is no reward."""


class Sample(NamedTuple):
    """An answer to judge."""

    example: Example
    completion: str
    ids: list[int]


def _for_ours(sample: Sample) -> dict[str, Any]:
    return {"prompt": sample.example.prompt, "completion": sample.completion, "answer": sample.example.answer}


def _for_verl(plural: str, sample: Sample) -> dict[str, Any]:
    example = sample.example
    return {
        f"data_source{plural}": example.columns.get("data_source"),
        f"solution_str{plural}": sample.completion,
        f"ground_truth{plural}": example.answer if example.stored_answer is None else example.stored_answer,
        f"extra_info{plural}": example.columns.get("extra_info") or {},
    }


def _for_trl(columns: Sequence[str], sample: Sample) -> dict[str, Any]:
    example, completion, ids = sample
    row, is_chat = {"answer": example.answer, **example.columns}, isinstance(example.prompt, list)
    return {name: row.get(name) for name in columns} | {
        "prompts": row["prompt"] if is_chat and isinstance(row.get("prompt"), list) else example.prompt,
        "completions": [{"role": "assistant", "content": completion}] if is_chat else completion,
        "completion_ids": ids,
    }


class Judge:
    """Calls a reward function in the way that its signature asks for, and checks the result.

    The function gets copies, which it may change. `columns` names the columns of the data.
    """

    def __init__(self, name: str, function: Callable[..., Any], columns: Sequence[str]) -> None:
        self._label, self._function, self._call = f"the reward {name}", function, function
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise RewardError(f"{self._label} {_SIGNATURES}.") from None
        names = signature.parameters.keys()
        is_trl, is_verl = names & {"completions", "completion_ids"}, names & {"solution_str", "solution_strs"}
        if is_trl and is_verl:
            raise RewardError(f"{self._label} {_SIGNATURES}, but not both.")
        self._is_batched = bool(is_trl) or "solution_strs" in names
        for_verl = functools.partial(_for_verl, "s" if self._is_batched else "")
        self._arguments = (
            functools.partial(_for_trl, columns) if is_trl else for_verl if is_verl else _for_ours
        )
        offered = [*self._arguments(Sample(Example(""), "", [])), *(_TRL_EXTRAS if is_trl else ())]
        takes_all = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()
        )
        self._taken = {name for name in offered if takes_all or name in names}
        misfit = _misfit(signature, **dict.fromkeys(self._taken))
        if misfit and (is_trl or is_verl):
            raise RewardError(f"{self._label}: {misfit}. It can take {', '.join(offered)}.")
        if not (is_trl or is_verl) and (misfit or not set(_OURS) <= names):  # it takes them by position
            meanings = [_ALSO_CALLED.get(name, name) for name in names]
            misplaced = any(m in (*_OURS, "") and m != ours for m, ours in zip(meanings, _OURS, strict=False))
            if misplaced or _misfit(signature, *_OURS):
                raise RewardError(f"{self._label} {_SIGNATURES}, but takes {signature}.")
            self._taken, self._call = set(_OURS), lambda **arguments: function(*arguments.values())

    def __call__(self, samples: Sequence[Sample], trl_extras: Mapping[str, Any]) -> list[float]:
        """A number for each sample, or NaN."""
        places = [sample.example.place for sample in samples]
        rows = [copy.deepcopy(self._select(self._arguments(sample))) for sample in samples]
        if self._is_batched:
            lists = {name: [row[name] for row in rows] for name in rows[0]}
            with self._blaming(batch := f"the batch that begins with {places[0]}"):
                returned = _started(self._call(**lists | self._select(trl_extras)))()
            listed = returned.tolist() if hasattr(returned, "tolist") else returned
            if not isinstance(listed, list | tuple) or len(listed) != len(samples):
                raise RewardError(
                    f"{self._label} returned {returned!r:.60} for {batch}. Return a list of {len(samples)}."
                )
            results = list(map(_started, listed))
        else:
            results = []
            for row, place in zip(rows, places, strict=True):
                with self._blaming(place):
                    results.append(_started(self._call(**row)))
        return list(map(self._number, results, places))

    def _select(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self._taken}

    @contextlib.contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            frames = traceback.extract_tb(error.__traceback__)
            # The innermost line in the function's own file, or else the line that raised.
            frame = ([f for f in frames if code and f.filename == code.co_filename] or frames)[-1]
            where = f"{frame.filename}, line {frame.lineno}"
            raise RewardError(f"{self._label} raised {error!r} ({where}) for {place}.") from error

    def _number(self, result: Callable[[], Any], place: str) -> float:
        with self._blaming(place):
            reward = result()
        if isinstance(reward, Mapping) and "score" in reward:  # verl's form
            reward = reward["score"]
        if reward is None:
            return math.nan
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if not isinstance(reward, str) and not math.isinf(reward):
                return float(reward)
        raise RewardError(
            f"{self._label} returned {reward!r:.60} for {place}. "
            "Return one finite number, or None to leave the sample out."
        )


class Panel:
    """The weighted sum of several rewards. A NaN is left out of the sum, which is NaN only if all are.

    Attributes:
        logged: The values that rewards written for TRL have passed to `log_metric`. Clear it after reading.
    """

    def __init__(
        self, rewards: Rewards, weights: Sequence[float] | None, examples: Sequence[Example]
    ) -> None:
        functions = [rewards] if callable(rewards) else rewards
        self._weights = [1.0] * len(functions) if weights is None else weights
        if not functions or len(self._weights) != len(functions):
            raise ValueError(f"Got {len(functions)} rewards and {len(self._weights)} weights. Give one each.")
        columns = dict.fromkeys(name for e in examples for name in e.columns if name != "prompt")
        if any(example.answer is not None for example in examples):
            columns["answer"] = None
        self.logged: dict[str, list[float]] = {}
        self.judges: dict[str, Judge] = {}
        for position, function in enumerate(functions, 1):
            name = getattr(function, "__name__", type(function).__name__)
            name = f"{name}_{position}" if name in self.judges else name
            self.judges[name] = Judge(name, function, list(columns))

    def __call__(
        self, samples: Sequence[Sample], trainer_state: Any
    ) -> tuple[list[float], dict[str, list[float]]]:
        """Each sample's total, and each reward's numbers before weighting."""
        extras = {"trainer_state": copy.copy(trainer_state), "log_metric": self._log}
        extras["log_extra"] = lambda *args, **kwargs: None
        parts = {name: judge(samples, extras) for name, judge in self.judges.items()}
        terms = [
            [weight * part for weight, part in zip(self._weights, row, strict=True) if not math.isnan(part)]
            for row in zip(*parts.values(), strict=True)
        ]
        return [sum(row) if row else math.nan for row in terms], parts

    def _log(self, name: str, value: SupportsFloat) -> None:
        number = float(value)
        self.logged.setdefault(str(name), []).append(number)


def _misfit(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> str | None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def _started(result: Any) -> Callable[[], Any]:
    """Return a function that waits for `result`. A coroutine starts now, so that a batch runs together."""
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(result, _event_loop()).result
    return lambda: result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The loop is kept because clients bind to it. It has a thread because a notebook has its own loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
