"""Running a training step as a flat list of tensor operations.

With small networks, most of a step's time goes to TensorDicts, modules, the autograd engine and the
optimiser's bookkeeping. None of that depends on the data, so it is run once, under ``make_fx``, and only its
kernels again.
"""

import time
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

from objectives.recipes.ppo.graphs import copied, folded, preallocated, pruned, without_results
from objectives.recipes.ppo.minibatches import Minibatches
from objectives.recipes.ppo.watching import Operations, Reads, Saved, python_state
from objectives.recipes.run.errors import first_line, note

Step = Callable[[TensorDictBase], dict[str, Tensor]]
_Kernels = Callable[..., tuple[Tensor, ...]]
_CUDA_WARMUP = 2
_CHANGING = "a Python value in it changes (make that a tensor, and change it in place)"


class _Unproved(Exception):
    pass


class Traced:
    """Calls `step`, through a trace for each batch size where that is shown to do the same.

    A trace is used only if the step reads no tensor in Python, changes no Python state of `module`, and on
    one batch gives the same results, weights, buffers and random state both ways. After `doubt`, the next
    step is eager again, and must make the very operations that were traced. Otherwise all further steps are
    eager, and a message says why.

    Args:
        compile: Fuse the operations with ``torch.compile``, and on CUDA capture them as a graph.

    Attributes:
        seconds: The time that tracing and compiling have taken.
    """

    def __init__(self, step: Step, module: nn.Module, *, compile: bool) -> None:
        self._step, self._module, self._compile = step, module, compile
        self._watched: dict[torch.Size, Operations] = {}
        self._kernels: dict[torch.Size, tuple[_Kernels, _Kernels]] = {}  # without results, and with them
        self._names: list[str] = []
        self._in_doubt, self._is_eager, self.seconds = True, False, 0.0

    def doubt(self) -> None:
        """Call when other code has run, which may have changed a number or replaced a tensor."""
        self._in_doubt = True

    def __call__(self, minibatches: Minibatches, index: int, *, report: bool) -> dict[str, Tensor]:
        """They have the same keys, in the same order, at every call. Only `report` makes sure of results."""
        shape = minibatches.shapes[index]
        if self._in_doubt or shape not in self._kernels:
            batch = minibatches[index]
            if self._is_eager:
                return self._step(batch)
            leaves = list(batch.values(include_nested=True, leaves_only=True))
            if self._in_doubt:
                self._in_doubt = False
                return self._watch(batch, leaves)
            start = time.perf_counter()
            out = self._prove(batch, leaves)
            self.seconds += time.perf_counter() - start
            if self._is_eager:
                return out
        return dict(zip(self._names, self._kernels[shape][report](*minibatches.leaves[index]), strict=False))

    def _watch(self, batch: TensorDictBase, leaves: list[Tensor]) -> dict[str, Tensor]:
        with Operations(leaves) as made:
            out = self._step(batch)
        if self._watched.setdefault(batch.shape, made).listed != made.listed:
            self._give_up(_CHANGING)
        return out

    def _prove(self, batch: TensorDictBase, leaves: list[Tensor]) -> dict[str, Tensor]:
        """Take the step eagerly. If it can then be traced, take it back: the kernels will repeat it."""
        held = [tensor for made in self._watched.values() for tensor in made.held.values()]
        before, state = Saved(held), python_state(self._module.modules())
        with Reads() as reads:
            out = self._watch(batch, leaves)
        if self._is_eager:
            return out
        after, self._names = Saved(held), list(out)
        try:
            if reads.found or self._watched[batch.shape].reads_data():
                raise _Unproved("Python reads the value of a tensor in it")
            if python_state(self._module.modules()) != state:
                raise _Unproved(_CHANGING)
            self._kernels[batch.shape] = self._build(batch, leaves, before, expected=(out, after), held=held)
            before.restore()
        except Exception as error:  # an operator may fail in any way outside of autograd
            self._module.zero_grad()
            after.restore()
            self._give_up(
                str(error) if isinstance(error, _Unproved) else f"its trace fails ({first_line(error)})"
            )
        return out

    def _build(
        self,
        batch: TensorDictBase,
        leaves: list[Tensor],
        before: Saved,
        *,
        expected: tuple[dict[str, Tensor], Saved],
        held: list[Tensor],
    ) -> tuple[_Kernels, _Kernels]:
        def flat(*_: Tensor) -> tuple[Tensor, ...]:  # the tracer knows the leaves inside `batch` by identity
            return tuple(self._step(batch).values())

        before.restore()
        graph, (out, after) = pruned(make_fx(flat)(*leaves)), expected
        quiet, reporting = (_interpreted(each(graph), leaves) for each in (without_results, copied))
        for kernels, results in ((quiet, []), (reporting, list(out.values()))):
            before.restore()
            found, now = list(kernels(*leaves)), Saved(held)
            pairs = zip(found + now.values + now.random, results + after.values + after.random, strict=True)
            if not all(torch.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs):
                raise _Unproved("its trace gives another result")
        if self._compile:  # compiled, the metrics cost too little to be worth a second compilation
            quiet = reporting = _compiled(graph, leaves)
        return quiet, reporting

    def _give_up(self, reason: str) -> None:
        self._is_eager = True
        self._kernels.clear()
        note(f"the update runs eagerly, which is slower, because {reason}.")


def _interpreted(module: fx.GraphModule, leaves: list[Tensor]) -> _Kernels:
    """The same kernels through ``torch.add`` and its kin, which cost half as much to call as ``aten.add``."""
    module = preallocated(folded(module, leaves), leaves)
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", None) == "aten":
            name = node.target.overloadpacket.__name__
            if isinstance(getattr(torch, name, None), BuiltinFunctionType):
                node.target = getattr(torch, name)
            elif isinstance(getattr(Tensor, name, None), MethodDescriptorType):
                node.op, node.target = "call_method", name
    module.recompile()
    vars(module).update([*module.named_parameters(), *module.named_buffers()])  # spares Module.__getattr__
    return torch.inference_mode()(module.forward)


def _compiled(module: fx.GraphModule, leaves: list[Tensor]) -> _Kernels:
    """The compiler gets all that comes before the optimiser's kernel, which is fused already."""
    kernel = next(node for node in module.graph.nodes if "_fused_" in str(node.target))
    halves = split_module(module, module, lambda node: int(node >= kernel), keep_original_order=True)
    halves.get_submodule("submod_0").compile(fullgraph=True, dynamic=False)
    kernels = torch.no_grad()(halves.forward)
    if leaves[0].is_cuda:
        kernels = CudaGraphModule(kernels, warmup=_CUDA_WARMUP, device=leaves[0].device)
    for _ in range(_CUDA_WARMUP + 1):  # compile and capture now, while the steps are to be taken back
        kernels(*leaves)
    return kernels
