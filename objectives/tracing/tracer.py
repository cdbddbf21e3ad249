"""Decides for each minibatch whether to run the step, to record it, or to replay a recording."""

import collections
import operator
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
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
        # Each is by the signature of a minibatch: its keys, shapes and types.
        self._recordings: dict[Hashable, Recording] = {}
        self._programs: dict[Hashable, Program] = {}
        self._confirmed: set[Hashable] = set()  # `step` has repeated their recording since the last change
        self._pinned_under: dict[Hashable, PythonState] = {}
        self._setbacks = collections.Counter[Hashable]()
        self._counts = self._last_counts = collections.Counter[Hashable]()

    def __call__(self, minibatches: Iterable[TensorDictBase], *, skip_outputs: int = 0) -> list[Any]:
        """Make a step on each minibatch, and return the outputs of all but the first `skip_outputs` steps."""
        if isinstance(minibatches, TensorDictBase):
            raise TypeError("A traced step takes an iterable of minibatches, such as batch.split(64).")
        self._confirmed.clear()
        self._counts, self._last_counts = collections.Counter(), self._counts
        for signature in self._recordings.keys() - self._last_counts.keys():
            self._forget(signature)
        source, outputs, code_ran = iter(minibatches), list[Any](), False
        for index, minibatch in enumerate(source):
            outputs.append(self._take(minibatch, code_ran, outputs_matter=index >= skip_outputs))
            code_ran = _runs_code(source)
        return outputs[skip_outputs:]

    def _take(self, minibatch: TensorDictBase, code_ran: bool, *, outputs_matter: bool) -> Any:
        if self._gave_up:
            return self._step(minibatch)
        try:
            signature, entries = read_minibatch(minibatch)
            self._counts[signature] += 1
            if code_ran:
                self._notice_changes("the iterable of minibatches")
            if signature in self._confirmed and not self._recordings[signature].holds_for(entries):
                self._confirmed.remove(signature)
            if signature not in self._confirmed and self._is_frequent(signature):
                self._refresh_state()
        except Untraceable as error:
            self._give_up(str(error))
        if self._gave_up:
            return self._step(minibatch)
        if signature in self._confirmed:
            try:
                output = self._programs[signature](minibatch, entries, outputs_matter=outputs_matter)
            except OtherBranch:  # raised before anything has changed
                pass
            else:
                self._setbacks[signature] = 0
                return output
        elif self._is_frequent(signature):
            return self._record(signature, minibatch, entries)
        output = self._step(minibatch)
        self._notice_changes("the step")
        return output

    def _is_frequent(self, signature: Hashable) -> bool:
        return max(self._counts[signature], self._last_counts[signature]) >= _WORTH_RECORDING

    def _refresh_state(self) -> None:
        if self._state is None or self._state.changed():
            self._state = PythonState(self._step)

    def _notice_changes(self, culprit: str) -> None:
        """Call after Python code has run, which may have changed what the step does."""
        if self._confirmed and self._state is not None and self._state.changed():
            for signature in list(self._confirmed):
                self._set_back(signature, f"{culprit} changes {self._state.describe_change()}")
            self._confirmed.clear()

    def _record(self, signature: Hashable, minibatch: TensorDictBase, entries: dict[Any, Tensor]) -> Any:
        """Run the step. A recording is replayed once two steps have made it, and its replay equals one."""
        state, earlier = self._state, self._recordings.get(signature)
        assert state is not None
        before = Snapshot(earlier) if earlier is not None and signature not in self._programs else None
        streams, recording = state.streams(), Recording(state)
        output = recording.run(self._step, minibatch, entries)
        if recording.problem is not None:
            self._give_up(recording.problem)
        elif state.changed() or state.streams() != streams:
            self._confirmed.clear()
            self._set_back(signature, f"it changes {state.describe_change()}")
        elif earlier is None or not recording.equals(earlier):
            self._forget(signature)
            self._recordings[signature], self._pinned_under[signature] = recording, state
            if before is not None and self._counts[signature] > 1:
                self._set_back(signature, "its operations or their numbers differ from one step to the next")
        elif before is None or self._build(signature, recording, before, list(entries.values())):
            earlier.unpin(recording, set() if self._pinned_under[signature] is state else state.storages)
            self._pinned_under[signature] = state
            self._confirmed.add(signature)
        return output

    def _build(
        self, signature: Hashable, recording: Recording, before: Snapshot, inputs: list[Tensor]
    ) -> bool:
        """Go back to `before` the step, try the replay, and return to the state after the step."""
        start, after = time.perf_counter(), Snapshot(recording)
        try:
            program = Program.checked(recording, inputs, before, after)
            self._compile(program, inputs)
            self._programs[signature] = program
        except Untraceable as error:
            self._give_up(str(error))
        finally:
            after.restore()
            self.seconds += time.perf_counter() - start
        return not self._gave_up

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

    def _set_back(self, signature: Hashable, reason: str) -> None:
        self._setbacks[signature] += 1
        if self._setbacks[signature] >= _MOST_SETBACKS and not self._gave_up:
            self._give_up(reason)

    def _forget(self, signature: Hashable) -> None:
        self._recordings.pop(signature, None)
        self._programs.pop(signature, None)
        self._pinned_under.pop(signature, None)

    def _give_up(self, reason: str) -> None:
        self._gave_up, self._state = True, None
        self._confirmed.clear()
        for signature in list(self._recordings):
            self._forget(signature)
        warnings.warn(f"trace runs the step eagerly, which is slower, because {reason}.", stacklevel=2)


def _runs_code(source: Iterator[Any]) -> bool:
    """Whether its next item may take Python code. One from a list takes none, also through ``yield from``."""
    inner = getattr(source, "gi_yieldfrom", None) or source
    return type(inner) not in _PLAIN_ITERATORS or not operator.length_hint(inner)
