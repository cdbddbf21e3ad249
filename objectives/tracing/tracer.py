"""Decides for each minibatch whether to run the step, to record it, or to replay a recording."""

import collections
import functools
import operator
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from objectives.tracing.minibatch import Untraceable, read_minibatch
from objectives.tracing.program import OtherBranch, Program
from objectives.tracing.python_state import PythonState
from objectives.tracing.recording import Recording
from objectives.tracing.snapshot import Snapshot

_WORTH_RECORDING = 3  # minibatches of one shape in a call; a recorded step costs more than a plain one
_MOST_SETBACKS = 4  # in a row; the first few may come from caches and optimiser state that fill
_MOST_COMPILATIONS = 4
_PLAIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


def trace(step: Callable[[TensorDictBase], Any], *, compile: bool = False) -> "Traced":
    """Make a training step faster, without changing its results.

    With small networks, most of a step's time goes to Python. `trace` records the step's tensor operations
    and replays only those. Every call runs `step` itself first and compares it with the recording, so
    whatever you change between two calls takes effect. Pass all minibatches of an update in one call.

    If a replay cannot be shown to equal `step`, then `step` runs for every minibatch, and one warning says
    why.

    Args:
        step: Takes a minibatch, makes one optimiser step, and returns tensors: one, a dictionary, a
            tuple or a TensorDict. It may also return None.
        compile: Also fuse the operations with ``torch.compile``, and on CUDA capture them as a graph.

    Returns:
        A function that takes an iterable of minibatches, and returns the list of `step`'s outputs.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> weight = torch.zeros((), requires_grad=True)
        >>> optimizer = torch.optim.SGD([weight], lr=0.25)
        >>> def step(minibatch):
        ...     loss = (weight - minibatch["target"]).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        ...     return loss.detach()
        >>> update = trace(step)
        >>> batch = TensorDict(target=torch.full([12], 32.0), batch_size=[12])
        >>> [loss.item() for loss in update(batch.split(2))]
        [1024.0, 256.0, 64.0, 16.0, 4.0, 1.0]
    """
    return Traced(step, compile=compile)


@dataclass
class _Kind:
    """What is known about the minibatches of one signature: the same keys, shapes and types."""

    count: int = 0  # in this call
    last_count: int = 0
    setbacks: int = 0
    recording: Recording | None = None
    pinned_under: PythonState | None = None
    program: Program | None = None
    is_confirmed: bool = False  # `step` has repeated the recording since the last change

    @property
    def is_frequent(self) -> bool:
        return max(self.count, self.last_count) >= _WORTH_RECORDING


class Traced:
    """What `trace` returns. Call it with an iterable of minibatches.

    Attributes:
        seconds: The time spent so far on building, checking and compiling replays.
    """

    def __init__(self, step: Callable[[TensorDictBase], Any], *, compile: bool) -> None:
        self._step, self.seconds = step, 0.0
        self._compilations_left = _MOST_COMPILATIONS if compile else None
        self._gave_up = False
        self._state: PythonState | None = None
        self._kinds = collections.defaultdict[Hashable, _Kind](_Kind)

    def __call__(self, minibatches: Iterable[TensorDictBase], *, skip_outputs: int = 0) -> list[Any]:
        """Make a step on each minibatch, and return the outputs of all but the first `skip_outputs` steps."""
        if isinstance(minibatches, TensorDictBase):
            raise TypeError("A traced step takes an iterable of minibatches, such as batch.split(64).")
        self._begin()
        source, outputs, code_ran = iter(minibatches), list[Any](), False
        for index, minibatch in enumerate(source):
            outputs.append(self._take(minibatch, code_ran, outputs_matter=index >= skip_outputs))
            code_ran = _runs_code(source)
        return outputs[skip_outputs:]

    def _begin(self) -> None:
        for signature, kind in list(self._kinds.items()):
            kind.count, kind.last_count, kind.is_confirmed = 0, kind.count, False
            if not kind.last_count:
                del self._kinds[signature]

    def _take(self, minibatch: TensorDictBase, code_ran: bool, *, outputs_matter: bool) -> Any:
        if self._gave_up:
            return self._step(minibatch)
        try:
            signature, entries = read_minibatch(minibatch)
            kind = self._kinds[signature]
            kind.count += 1
            if code_ran:
                self._notice_changes("the iterable of minibatches")
            if kind.recording is None or not kind.recording.holds_for(entries):
                kind.is_confirmed = False
            if not kind.is_confirmed and kind.is_frequent:
                self._refresh_state()
        except Untraceable as error:
            self._give_up(str(error))
        if self._gave_up:
            return self._step(minibatch)
        if kind.is_confirmed and kind.program is not None:
            try:
                output = kind.program(minibatch, entries, outputs_matter=outputs_matter)
            except OtherBranch:  # raised before anything has changed
                pass
            else:
                kind.setbacks = 0
                return output
        elif kind.is_frequent:
            return self._record(kind, minibatch, entries)
        output = self._step(minibatch)
        self._notice_changes("the step")
        return output

    def _refresh_state(self) -> None:
        if self._state is None or self._state.changed():
            self._state = PythonState(self._step)

    def _notice_changes(self, culprit: str) -> None:
        """Call after Python code has run, which may have changed what the step does."""
        confirmed = [kind for kind in self._kinds.values() if kind.is_confirmed]
        if confirmed and (state := self._state) is not None and state.changed():
            for kind in confirmed:
                kind.is_confirmed = False
                self._set_back(kind, f"{culprit} changes {state.describe_change()}")

    def _record(self, kind: _Kind, minibatch: TensorDictBase, entries: dict[Any, Tensor]) -> Any:
        """Run the step. A recording is replayed once two steps have made it, and its replay equals one."""
        state, earlier = self._state, kind.recording
        assert state is not None
        before = Snapshot(earlier) if earlier is not None and kind.program is None else None
        streams, recording = state.streams(), Recording(state)
        output = recording.run(self._step, minibatch, entries)
        if recording.problem is not None:
            self._give_up(recording.problem)
        elif state.changed() or state.streams() != streams:
            for each in self._kinds.values():
                each.is_confirmed = False
            self._set_back(kind, f"it changes {state.describe_change()}")
        elif earlier is None or not recording.equals(earlier):
            kind.recording, kind.pinned_under, kind.program = recording, state, None
            if before is not None and kind.count > 1:
                self._set_back(kind, "its operations or their numbers differ from one step to the next")
        else:
            if before is not None:
                kind.program = self._build(recording, before, list(entries.values()))
            earlier.unpin(recording, set() if kind.pinned_under is state else state.storages)
            kind.pinned_under, kind.is_confirmed = state, True
        return output

    def _build(self, recording: Recording, before: Snapshot, inputs: list[Tensor]) -> Program | None:
        """Go back to `before` the step, try the replay, and return to the state after the step."""
        start, after = time.perf_counter(), Snapshot(recording)
        try:
            program = Program.checked(recording, inputs, before, after)
            self._compile(program, inputs)
        except Untraceable as error:
            self._give_up(str(error))
            return None
        finally:
            after.restore()
            self.seconds += time.perf_counter() - start
        return program

    def _compile(self, program: Program, inputs: list[Tensor]) -> None:
        if self._compilations_left is None:
            return
        try:
            if self._compilations_left == 0:
                raise Untraceable("it keeps changing. Make a scheduled number a tensor, and set it in place")
            self._compilations_left -= 1
            program.compile(inputs)
        except Untraceable as error:
            self._compilations_left = None
            warnings.warn(f"trace replays the step without compiling it, because {error}.", stacklevel=2)

    def _set_back(self, kind: _Kind, reason: str) -> None:
        kind.setbacks += 1
        if kind.setbacks >= _MOST_SETBACKS and not self._gave_up:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self._gave_up, self._state = True, None
        self._kinds.clear()
        warnings.warn(f"trace runs the step eagerly, which is slower, because {reason}.", stacklevel=2)


class TracedLoop(Traced):
    """For a loop in which each input follows from the last output, and nothing in between changes `step`."""

    def start(self) -> Callable[[TensorDictBase], Any]:
        """Begin a pass, as a call of `Traced` does, and return the function that makes one step of it."""
        self._begin()
        return functools.partial(self._take, code_ran=False, outputs_matter=True)


def _runs_code(source: Iterator[Any]) -> bool:
    """Whether its next item may take Python code. One from a list takes none, also through ``yield from``."""
    inner = getattr(source, "gi_yieldfrom", None) or source
    return type(inner) not in _PLAIN_ITERATORS or not operator.length_hint(inner)
