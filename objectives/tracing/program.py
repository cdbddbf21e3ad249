"""Turns a recording into a Python function that makes its operations, and nothing else."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor

from objectives._utils.internals import BINDINGS, below_autograd, pytree
from objectives.tracing.minibatch import Untraceable
from objectives.tracing.recording import Operation, Recording, step_optimizer
from objectives.tracing.reuse import reusing_memory
from objectives.tracing.snapshot import Snapshot, all_close

_CUDA_WARMUP = 2


class OtherBranch(Exception):
    """A flag that the step reads differs from the recording's, so the step itself must run."""


class Program:
    """Replays a recording on another minibatch. `bind` chooses the function to call for an operator."""

    def __init__(self, recording: Recording, bind: Callable[[Any], Any]) -> None:
        self._recording, self._bind = recording, bind
        self._weights = list(recording.parameters.values())
        self._operations, self._kept = reusing_memory(recording)
        self._run = self._define(self._operations, recording.inputs, recording.results, kept=self._kept)

    @functools.cached_property
    def _run_without_outputs(self) -> Callable[..., Sequence[Any]]:
        count, results = self._recording.output_spec.num_leaves, self._recording.results
        rest = ["None"] * count + results[count:]
        return self._define(self._operations, self._recording.inputs, rest, kept=self._kept)

    @classmethod
    def checked(
        cls, recording: Recording, inputs: list[Tensor], before: Snapshot, after: Snapshot
    ) -> "Program":
        """A program that leads from `before` to `after` as the recorded step did, with the same results."""
        problem = "its replay gives another result"
        for bind in (_quick_binding, lambda operator: operator):
            before.restore()
            try:
                program = cls(recording, bind)
                found = program._run(*inputs)
            except Exception as error:  # outside of autograd, an operator may fail in any way
                problem = f"its replay fails ({_gist(error)})"
                continue
            if all_close(found, recording.values) and after.matches_present():
                return program
        raise Untraceable(problem)

    def __call__(self, minibatch: TensorDictBase, entries: dict[Any, Tensor], *, outputs_matter: bool) -> Any:
        run = self._run if outputs_matter else self._run_without_outputs
        recording, results = self._recording, iter(run(*entries.values()))
        outputs = list(itertools.islice(results, recording.output_spec.num_leaves))
        for key in recording.stored_keys:
            minibatch.set(key, next(results))
        for parameter, gradient in zip(self._weights, results, strict=True):
            parameter.grad = gradient
        return pytree.tree_unflatten(outputs, recording.output_spec) if outputs_matter else None

    def compile(self, inputs: list[Tensor]) -> None:
        """Compile all that comes before the optimiser. This makes some steps, which the caller takes back."""
        recording = self._recording
        cut = len(recording.operations) if recording.before_optimizer is None else recording.before_optimizer
        first, rest = recording.operations[:cut], recording.operations[cut:]
        wanted = {name for operation in rest for name in operation.reads} | {*recording.result_reads}
        passed = [
            name for name in (*recording.inputs, *(n for op in first for n in op.makes)) if name in wanted
        ]
        head = self._define(first, recording.inputs, passed, compiled=True)
        tail = self._define(rest, passed, recording.results)

        def run(*tensors: Tensor) -> Any:
            return tail(*head(*tensors))

        try:
            whole = _captured(run, recording, inputs) if _can_capture(recording, inputs) else run
            for _ in range(_CUDA_WARMUP + 1):
                whole(*inputs)
        except OtherBranch:
            pass
        except RuntimeError as error:
            raise Untraceable(
                f"torch.compile fails ({_gist(getattr(error, 'inner_exception', error))})"
            ) from error
        self._run = self._run_without_outputs = whole

    def _define(
        self,
        operations: list[Operation],
        inputs: list[str],
        results: list[str],
        *,
        compiled: bool = False,
        kept: Mapping[str, Tensor] = {},
    ) -> Callable[..., Sequence[Any]]:
        """Write the function backwards, to leave out what no result needs and to free each tensor early."""
        names = {
            "torch": torch,
            "device": torch.device,
            "inf": math.inf,
            "nan": math.nan,
            "OtherBranch": OtherBranch,
        }
        names |= {**self._recording.constants, **kept}
        lines, needed = [f"return [{', '.join(results)}]"], set(results)
        for index, operation in reversed(list(enumerate(operations))):
            if not operation.has_effect and needed.isdisjoint(operation.makes):
                continue
            names[f"f{index}"] = operation.function if compiled else self._bind(operation.function)
            call = f"f{index}({operation.arguments})"
            if finished := sorted({*operation.reads, *operation.makes} - needed - kept.keys()):
                lines.append(f"del {', '.join(finished)}")
            needed.update(operation.reads)
            is_flag = operation.expected is not None
            lines.append(
                f"if {call} != {operation.expected}: raise OtherBranch"
                if is_flag
                else f"{operation.targets} = {call}"
            )
        exec("\n    ".join([f"def replay({', '.join(inputs)}):", *reversed(lines)]), names)
        replay: Any = names["replay"]
        if compiled:  # with torch's own random numbers, so that dropout drops what the step would
            return torch.no_grad()(torch.compile(replay, dynamic=False, options={"fallback_random": True}))

        def run(*tensors: Tensor) -> Sequence[Any]:
            with below_autograd():
                return replay(*tensors)

        return run


def _quick_binding(operator: Any) -> Any:
    """``torch.add`` for ``aten.add``, which costs half as much to call. A few take other arguments."""
    if getattr(operator, "namespace", None) == "aten":
        name = operator.overloadpacket.__name__
        for space in BINDINGS:
            if isinstance(found := getattr(space, name, None), BuiltinFunctionType | MethodDescriptorType):
                return found
    return operator


def _can_capture(recording: Recording, inputs: list[Tensor]) -> bool:
    """A CUDA graph repeats kernels only. It would miss Python code, and freeze a value on the CPU."""
    needs_python = any(
        op.function is step_optimizer or op.expected is not None for op in recording.operations
    )
    values = (*inputs, *recording.constants.values(), *(v for v in recording.values if v is not None))
    return not needs_python and all(isinstance(value, Tensor) and value.is_cuda for value in values)


def _captured(run: Callable[..., Any], recording: Recording, inputs: list[Tensor]) -> Callable[..., Any]:
    """`CudaGraphModule` returns copies of a tuple of tensors, so the results that are None are kept out."""
    graph = CudaGraphModule(
        lambda *tensors: tuple(result for result in run(*tensors) if result is not None),
        warmup=_CUDA_WARMUP,
        device=inputs[0].device,
    )

    def replay(*tensors: Tensor) -> list[Any]:
        results = iter(graph(*tensors))
        return [None if value is None else next(results) for value in recording.values]

    return replay


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
