"""Runs a step, and writes down the tensor operations that it makes, those of ``backward`` included."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from objectives._utils.internals import TorchDispatchMode, pytree, written_arguments
from objectives.tracing.minibatch import Untraceable, read_minibatch
from objectives.tracing.python_state import PythonState

_aten = torch.ops.aten
_READS = "Python reads a tensor's value in it, as .item() does. Keep the value a tensor"
_SPELLED_BY_REPR = (
    int,
    float,
    complex,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
# These see a tensor's values, and no operator shows it.
_HIDDEN_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"}
_HIDDEN_READS |= {"tensor_split", "_pack_padded_sequence", "ctc_loss"}


class Operation(NamedTuple):
    """One call, with its arguments and the targets of its results as Python source."""

    function: Any
    arguments: str
    targets: str
    reads: list[str]  # the names of tensors
    makes: list[str]
    has_effect: bool  # so it must run even if nothing reads its results
    expected: bool | None = None  # the flag that it gave to Python, on which the step may have branched


class Layout(NamedTuple):
    """Where a tensor that the step made lies in the memory of `base`, the first tensor to show that."""

    base: str
    device: torch.device
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class Recording(TorchDispatchMode):
    """The operations of one step. Two steps with equal recordings compute the same function.

    A tensor is known by the memory that it shows, so a ``detach`` or a view that is undone needs no
    operation. One that is neither in the minibatch nor made by the step, such as a weight, is a constant.
    A replay sees what is written into a constant, but not that it was replaced.

    Attributes:
        problem: Why no replay can stand in for the step, or None.
        results: The names of the tensors in the step's output, of those that it stored in the minibatch,
            and of the gradients that it left. `values` has the tensors themselves.
        parameters: The constants that require a gradient, by their id.
        pinned: The places of the entries that the step may also have read as constants, by key. The
            recording would not show that, so it holds only for minibatches with those very tensors.
    """

    def __init__(self, state: PythonState) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.constants: dict[str, Any] = {}
        self.written: dict[Any, Tensor] = {}  # the constants that the step changes, by their storage
        self.parameters: dict[int, Tensor] = {}
        self.layouts: dict[str, Layout] = {}
        self.problem: str | None = None
        self.before_optimizer: int | None = None  # a number of operations
        self._state = state
        self._names: dict[Any, str] = {}  # of the minibatch's tensors and the step's own, by their place
        self._own: dict[Any, str] = {}  # the storages that the step made, each with its first tensor's name
        self._held = set[Any]()  # the constants' storages
        self._constant_names: dict[Any, str] = {}
        self._has_had_effect = False
        self._optimizers: list[tuple[int, str | None] | None] = []  # those whose `step` is running

    def run(self, step: Callable[[Any], Any], minibatch: TensorDictBase, entries: dict[Any, Tensor]) -> Any:
        """Record ``step(minibatch)``, and return its output."""
        self.inputs = [f"x{index}" for index in range(len(entries))]
        self._names = {_place(entry): name for name, entry in zip(self.inputs, entries.values(), strict=True)}
        self._given = {place[0] for place in self._names}
        self.pinned = {key: _place(entry) for key, entry in entries.items()}
        with (
            register_optimizer_step_pre_hook(self._enter_optimizer),
            register_optimizer_step_post_hook(self._leave_optimizer),
            _HiddenReads(self),
            self,
        ):
            output = step(minibatch)
        try:
            self._finish(output, minibatch, entries)
        except Untraceable as error:
            self.refuse(str(error))
        del self._names, self._own, self._given, self._state  # they kept every intermediate result alive
        return output

    def equals(self, other: "Recording") -> bool:
        mine, theirs = (
            (r.operations, r._constant_names, r.results, r.output_spec, r.stored_keys, [*r.parameters])
            for r in (self, other)
        )
        return mine == theirs

    def holds_for(self, entries: dict[Any, Tensor]) -> bool:
        return all(_place(entries[key]) == place for key, place in self.pinned.items())

    def unpin(self, repeat: "Recording", newly_reached: set[Any]) -> None:
        """An entry that was another tensor in an equal recording is no constant, unless the step changed."""
        self.pinned = {
            key: place
            for key, place in repeat.pinned.items()
            if place == self.pinned.get(key) or place[0] in newly_reached
        }

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _finish(self, output: Any, minibatch: TensorDictBase, entries: dict[Any, Tensor]) -> None:
        outputs, self.output_spec = pytree.tree_flatten(output)
        now = read_minibatch(minibatch)[1]
        if entries.keys() - now.keys():
            raise Untraceable("it deletes entries of the minibatch")
        stored = {
            key: new for key, new in now.items() if key not in entries or _place(new) != _place(entries[key])
        }
        gradients = [parameter.grad for parameter in self.parameters.values()]
        is_stepped = any(
            parameter.untyped_storage() in self.written for parameter in self.parameters.values()
        )
        if not is_stepped and any(gradient is not None for gradient in gradients):
            raise Untraceable("it leaves gradients and makes no optimiser step")
        self.stored_keys, self.result_reads = list(stored), list[str]()
        self.values = [*outputs, *stored.values(), *gradients]
        self.results = [self._spell(value, self.result_reads) for value in self.values]
        self.values = [value.detach() if isinstance(value, Tensor) else value for value in self.values]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, reads = kwargs or {}, list[str]()
        if func.namespace == "profiler" or (self.problem and not self._optimizers):
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:  # torch.tensor(...), whose content is part of the recording
            literal = self._constant(
                (repr(args[0].tolist()), *_place(args[0])[1:], args[0].device), args[0].clone()
            )
            return self._add(_aten.clone.default, literal, [], func(*args), has_effect=False)
        try:
            spelled = [self._spell(arg, reads) for arg in args]
            spelled += [f"{name}={self._spell(arg, reads)}" for name, arg in kwargs.items()]
            replayed, written, has_effect, tags = _facts(func)
            self._note_writes([args[at] if at < len(args) else kwargs.get(name) for at, name in written])
        except Untraceable as error:
            self.refuse(str(error))
            return func(*args, **kwargs)
        self._has_had_effect |= torch.Tag.nondeterministic_seeded in tags
        out = func(*args, **kwargs)
        if torch.Tag.dynamic_output_shape in tags and (
            func is not _aten.index.Tensor or any(map(_is_mask, args[1]))
        ):
            self.refuse(
                f"the shape of {func}'s result depends on the data. Use torch.where, not a boolean index"
            )
        elif torch.Tag.data_dependent_output in tags:
            if type(out) is not bool or self._has_had_effect:
                self.refuse(_READS)
            self.operations.append(Operation(func, ", ".join(spelled), "_", reads, [], True, out))
            return out
        if not reads and not has_effect and self._shows_constant(out, args):
            return out
        return self._add(replayed, ", ".join(spelled), reads, out, has_effect=has_effect)

    def _shows_constant(self, out: Any, args: Any) -> bool:
        """A view of a constant is a constant itself."""
        first = out[0] if isinstance(out, list) and out else out
        return (
            _is_plain(first) and bool(args) and _is_plain(args[0]) and _place(first)[0] is _place(args[0])[0]
        )

    def _add(self, function: Any, arguments: str, reads: list[str], out: Any, *, has_effect: bool) -> Any:
        makes: list[str] = []
        targets = self._name_results(out, makes)
        if makes or has_effect:
            self.operations.append(
                Operation(function, arguments, targets if makes else "_", reads, makes, has_effect)
            )
        return out

    def _name_results(self, out: Any, makes: list[str]) -> str:
        if isinstance(out, tuple | list):
            return f"[{', '.join(self._name_results(each, makes) for each in out)}]"
        if not _is_plain(out) or (place := _place(out)) in self._names or place in self._constant_names:
            return "_"
        makes.append(name := f"v{len(self._names)}")
        self._names[place] = name
        if place[0] not in self._given and place[0] not in self._held:
            self.layouts[name] = Layout(self._own.setdefault(place[0], name), out.device, *place[1:])
        return name

    def _spell(self, value: Any, reads: list[str]) -> str:
        if isinstance(value, Tensor):
            if not _is_plain(value):
                raise Untraceable("it uses a sparse or complex tensor, or a subclass of Tensor")
            if (name := self._names.get(place := _place(value))) is not None:
                if value.requires_grad and place[0] in self._given:
                    raise Untraceable("a tensor of the minibatch requires a gradient. Detach the batch")
                reads.append(name)
                return name
            if value.requires_grad and value.is_leaf and not value._is_view():
                self.parameters[id(value)] = value
            self._held.add(place[0])
            return self._constant_names.get(place) or self._constant(place, value.detach())
        if isinstance(value, tuple | list):
            return f"[{', '.join([self._spell(each, reads) for each in value])}]"
        if isinstance(value, torch.Generator):
            return self._constant(value, value)
        if isinstance(value, _SPELLED_BY_REPR) and type(value).__module__ in ("builtins", "torch"):
            return repr(value)
        raise Untraceable(f"it passes on or returns a {type(value).__name__}")

    def _constant(self, identity: Any, value: Any) -> str:
        name = self._constant_names.setdefault(identity, f"c{len(self._constant_names)}")
        self.constants.setdefault(name, value)
        return name

    def _note_writes(self, arguments: list[Any]) -> None:
        for argument in arguments:
            for tensor in argument if isinstance(argument, tuple | list) else [argument]:
                if tensor is None or (storage := tensor.untyped_storage()) in self._own:
                    continue
                if storage in self._given:
                    raise Untraceable("it changes a tensor of the minibatch in place. Assign a new tensor")
                self._has_had_effect = True
                self.written.setdefault(storage, tensor.detach())

    def _enter_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """A fused optimiser is one operation. Any other counts its steps in Python, so a replay calls it."""
        if self.before_optimizer is None:
            self.before_optimizer = len(self.operations)
        is_called = not (optimizer.defaults.get("fused") or self._optimizers or args[1:] or kwargs)
        if not is_called or self._state.changed():
            self._optimizers.append(None)
            return
        reads: list[str] = []
        try:
            gradients = self._spell(
                [p.grad for group in optimizer.param_groups for p in group["params"]], reads
            )
            arguments = f"{self._constant(optimizer, optimizer)}, {gradients}"
            self.operations.append(Operation(step_optimizer, arguments, "_", reads, [], True))
        except Untraceable as error:
            self.refuse(str(error))
        self._optimizers.append((len(self.operations), self.problem))

    def _leave_optimizer(self, *_: Any) -> None:
        if (before := self._optimizers.pop()) is not None:
            count, self.problem = before
            del self.operations[count:]


def step_optimizer(optimizer: torch.optim.Optimizer, gradients: list[Tensor | None]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()


class _HiddenReads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        copies_values = name in ("tensor", "as_tensor", "new_tensor") and any(
            isinstance(arg, list | tuple) and any(isinstance(x, Tensor) for x in pytree.tree_leaves(arg))
            for arg in args
        )
        if name in _HIDDEN_READS or copies_values:
            self._recording.refuse(_READS)
        return func(*args, **(kwargs or {}))


class _Facts(NamedTuple):
    replayed: Any  # the operator that a replay calls
    written: Sequence[tuple[int, str]] = ()  # the position and name of each argument that it changes
    has_effect: bool = False
    tags: Sequence[torch.Tag] = ()


@functools.cache
def _facts(func: Any) -> _Facts:
    name = func.overloadpacket.__name__
    if torch.Tag.inplace_view in func.tags:  # a replay's tensor keeps its shape, as it may stand for several
        if name not in ("squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "detach_"):
            raise Untraceable(f"it calls {name}")
        return _Facts(getattr(_aten, name[:-1]))
    written, is_random = written_arguments(func), torch.Tag.nondeterministic_seeded in func.tags
    may_raise = name.startswith(("_assert", "_linalg_check"))
    return _Facts(
        func, written, bool(written) or is_random or may_raise or func.namespace != "aten", func.tags
    )


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_complex())
    )


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
