"""Calling reward functions, whether they were written for this package, for TRL or for verl."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from objectives_envs.text.examples import Example, Prompt

Reward = Callable[[Prompt, str, str | None], SupportsFloat | None]
"""`reward(prompt, completion, answer)` gives a number, or None or NaN where it cannot judge."""

Rewards = Callable[..., Any] | Sequence[Callable[..., Any]]
"""A `Reward`, a function written for TRL or verl, or several of these."""

_OURS = ("prompt", "completion", "answer")
_ALSO_CALLED = {"question": "prompt", "response": "completion", "ground_truth": "answer", "data_source": ""}
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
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


class Judge:
    """Calls a reward function in the way that its signature asks for, and checks the result.

    The function gets copies, which it may change. `columns` names the columns of the data.
    What the function passes to `log_metric` is appended to `logged`.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], columns: Sequence[str], logged: dict[str, list[float]]
    ) -> None:
        self._label, self._function = f"the reward {name}", function
        self._columns, self._logged = columns, logged
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise RewardError(f"{self._label} {_SIGNATURES}.") from None
        self._names = names = self._signature.parameters.keys()
        self._is_trl = bool(names & {"completions", "completion_ids"})
        self._is_batched = self._is_trl or "solution_strs" in names
        if self._is_trl and names & {"solution_str", "solution_strs"}:
            raise RewardError(f"{self._label} {_SIGNATURES}, but not both.")
        self._check_arguments()

    def __call__(self, samples: Sequence[Sample], trainer_state: Any) -> list[float]:
        """A number for each sample, or NaN."""
        places = [sample.example.place for sample in samples]
        if not self._is_batched:
            results = []
            for sample, place in zip(samples, places, strict=True):
                with self._blaming(place):
                    results.append(_started(self._call_on_one(sample)))
            return [self._number(result, place) for result, place in zip(results, places, strict=True)]
        with self._blaming(batch := f"the batch that begins with {places[0]}"):
            returned = _started(self._call(self._batch_arguments(samples, trainer_state)))()
        results = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(results, list | tuple) or len(results) != len(samples):
            raise RewardError(
                f"{self._label} returned {returned!r:.60} for {batch}. Return a list of {len(samples)}."
            )
        return [self._number(_started(result), place) for result, place in zip(results, places, strict=True)]

    def _check_arguments(self) -> None:
        if self._is_batched or "solution_str" in self._names:
            offered = [*_TRL, *self._columns] if self._is_trl else _VERL_BATCH if self._is_batched else _VERL
            try:
                self._signature.bind(**self._accepted(dict.fromkeys(offered)))
            except TypeError as error:
                raise RewardError(f"{self._label}: {error}. It can take {', '.join(offered)}.") from None
        elif not set(_OURS) <= self._names:
            meanings = [_ALSO_CALLED.get(name, name) for name in self._names]
            misplaced = any(m in (*_OURS, "") and m != ours for m, ours in zip(meanings, _OURS, strict=False))
            if misplaced or not self._binds(*_OURS):
                raise RewardError(f"{self._label} {_SIGNATURES}, but takes {self._signature}.")

    def _binds(self, *args: Any, **kwargs: Any) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _call_on_one(self, sample: Sample) -> Any:
        if "solution_str" in self._names:
            return self._call(dict(zip(_VERL, _verl_arguments(sample), strict=True)))
        arguments = (copy.deepcopy(sample.example.prompt), sample.completion, sample.example.answer)
        by_name = dict(zip(_OURS, arguments, strict=True))
        if set(_OURS) <= self._names and self._binds(**by_name):
            return self._function(**by_name)
        return self._function(*arguments)

    def _batch_arguments(self, samples: Sequence[Sample], trainer_state: Any) -> dict[str, Any]:
        if not self._is_trl:
            return dict(
                zip(_VERL_BATCH, map(list, zip(*map(_verl_arguments, samples), strict=True)), strict=True)
            )
        rows = [{"answer": sample.example.answer, **sample.example.columns} for sample in samples]
        return {
            **{name: [copy.deepcopy(row.get(name)) for row in rows] for name in self._columns},
            "prompts": [copy.deepcopy(_stored_prompt(sample.example)) for sample in samples],
            "completions": [_trl_completion(sample) for sample in samples],
            "completion_ids": [list(sample.ids) for sample in samples],
            "trainer_state": copy.copy(trainer_state),
            "log_metric": self._log_metric,
            "log_extra": lambda *args, **kwargs: None,
        }

    def _log_metric(self, name: str, value: SupportsFloat) -> None:
        number = float(value)
        self._logged.setdefault(str(name), []).append(number)

    def _call(self, offered: dict[str, Any]) -> Any:
        return self._function(**self._accepted(offered))

    def _accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        takes_all = any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values())
        return {name: value for name, value in offered.items() if takes_all or name in self._names}

    @contextlib.contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RewardError(f"{self._label} raised {error!r}{self._line(error)} for {place}.") from error

    def _line(self, error: BaseException) -> str:
        """The innermost line in the function's own file, or else the line that raised."""
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([f for f in frames if code and f.filename == code.co_filename] or frames)[-1]
        return f" ({frame.filename}, line {frame.lineno})"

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
        named = _by_name([rewards] if callable(rewards) else rewards)
        self._weights = [1.0] * len(named) if weights is None else weights
        if not named or len(self._weights) != len(named):
            raise ValueError(f"Got {len(named)} rewards and {len(self._weights)} weights. Give one for each.")
        columns = dict.fromkeys(name for e in examples for name in e.columns if name != "prompt")
        if any(example.answer is not None for example in examples):
            columns["answer"] = None
        self.logged: dict[str, list[float]] = {}
        self.judges = {name: Judge(name, f, list(columns), self.logged) for name, f in named.items()}

    def __call__(
        self, samples: Sequence[Sample], trainer_state: Any
    ) -> tuple[list[float], dict[str, list[float]]]:
        """Each sample's total, and each reward's numbers before weighting."""
        parts = {name: judge(samples, trainer_state) for name, judge in self.judges.items()}
        terms = [
            [weight * part for weight, part in zip(self._weights, row, strict=True) if not math.isnan(part)]
            for row in zip(*parts.values(), strict=True)
        ]
        return [sum(row) if row else math.nan for row in terms], parts


def _by_name(functions: Iterable[Any]) -> dict[str, Any]:
    """Map each function's name to the function. A repeated name gets a number."""
    named: dict[str, Any] = {}
    for position, function in enumerate(functions, 1):
        name = getattr(function, "__name__", type(function).__name__)
        named[f"{name}_{position}" if name in named else name] = function
    return named


def _stored_prompt(example: Example) -> Any:
    stored = example.columns.get("prompt")
    return stored if isinstance(stored, list) and isinstance(example.prompt, list) else example.prompt


def _trl_completion(sample: Sample) -> Prompt:
    is_chat = isinstance(sample.example.prompt, list)
    return [{"role": "assistant", "content": sample.completion}] if is_chat else sample.completion


def _verl_arguments(sample: Sample) -> tuple[Any, ...]:
    example, columns = sample.example, sample.example.columns
    truth = example.answer if example.stored_answer is None else example.stored_answer
    return copy.deepcopy(
        (columns.get("data_source"), sample.completion, truth, columns.get("extra_info") or {})
    )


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
