"""Running a training step as a flat list of tensor operations.

With small networks, most of a step's time goes to TensorDicts, modules, the autograd engine and the
optimiser's bookkeeping. None of that depends on the data, so it is run once, under ``make_fx``, and only its
kernels again.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, MethodDescriptorType

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

from objectives.recipes.ppo.graphs import folded, preallocated, pruned

Step = Callable[[TensorDictBase], dict[str, Tensor]]
_Kernels = Callable[..., tuple[Tensor, ...]]
_CUDA_WARMUP = 2


class Traced:
    """Traces `step` once for each batch size, and from then on repeats the tensor operations that it made.

    So `step` must not branch on its data, and whatever changes between calls must be a tensor that is changed
    in place. Operations that lead to neither a result nor a change are left out.

    Args:
        rehearsal: Gives a context in which `step` changes nothing.
        compile: Fuse the operations with ``torch.compile``, and on CUDA capture them as a graph.
    """

    def __init__(self, step: Step, rehearsal: Callable[[], AbstractContextManager], *, compile: bool) -> None:
        self._step, self._rehearsal, self._compile = step, rehearsal, compile
        self._kernels: dict[torch.Size, _Kernels] = {}
        self._names: list[str] = []

    def __call__(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """`batch` has the same keys, in the same order, at every call."""
        leaves = list(batch.values(include_nested=True, leaves_only=True))
        if batch.shape not in self._kernels:
            with self._rehearsal():
                graph = pruned(self._trace(batch, leaves))
                self._kernels[batch.shape] = (_compiled if self._compile else _interpreted)(graph, leaves)
        return dict(zip(self._names, self._kernels[batch.shape](*leaves), strict=True))

    def _trace(self, batch: TensorDictBase, leaves: list[Tensor]) -> fx.GraphModule:
        # An ordinary call comes first, so that the optimiser's state is not created inside the trace.
        self._names = list(self._step(batch))

        def flat(*_: Tensor) -> tuple[Tensor, ...]:  # the tracer knows the leaves inside `batch` by identity
            return tuple(self._step(batch).values())

        return make_fx(flat)(*leaves)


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
    for _ in range(_CUDA_WARMUP + 1):  # compile and capture now, while steps change nothing
        kernels(*leaves)
    return kernels
