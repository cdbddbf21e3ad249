"""Watching an eager step, to learn whether a trace can stand in for it."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from objectives._utils.devices import random_states, set_random_states

_READS = {"tolist", "numpy", "__array__", "__dlpack__"}  # these pass no operator
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEX = torch.ops.aten.index.Tensor  # whose shape depends on the data only if it is given flags
_LITERAL = torch.ops.aten.lift_fresh.default


class Operations(TorchDispatchMode):
    """Lists a step's operators, with every Python value and the origin of every tensor that they get.

    Two steps with equal lists compute the same function of `inputs` and of the tensors in `held`.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.listed: list[Any] = []
        self.held: dict[int, Tensor] = {}
        self._origins = {_place(tensor): -1 - index for index, tensor in enumerate(inputs)}
        self._results: list[Any] = []  # kept, so that no address is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is _LITERAL:
            self.listed.append((func, out.tolist()))
        else:
            self.listed.append((func, self._describe(args), kwargs and self._describe([*kwargs.items()])))
        self._results.append(out)
        for result in out if isinstance(out, tuple | list) else (out,):
            if isinstance(result, Tensor) and (place := _place(result)) not in self.held:
                self._origins.setdefault(place, len(self.listed))
        return out

    def __exit__(self, *error: Any) -> None:
        self._results.clear()
        super().__exit__(*error)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if (origin := self._origins.get(place := _place(value))) is not None:
                return origin
            self.held.setdefault(place, value)
            return place, value.storage_offset()
        if isinstance(value, tuple | list):
            return [self._describe(each) for each in value]
        return None if isinstance(value, torch.ScriptObject) else value if value == value else "NaN"

    def reads_data(self) -> bool:
        """Whether Python saw a tensor's value, or a shape that depends on one."""
        return any(_DATA_DEPENDENT.intersection(func.tags) for func, *_ in self.listed if func is not _INDEX)


class Reads(TorchFunctionMode):
    """Notices a tensor being turned into a list or an array."""

    found = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.found |= name in _READS or (name == "__getitem__" and _has_flags(args[1]))
        return func(*args, **(kwargs or {}))


def python_state(modules: Iterable[nn.Module]) -> Any:
    """What a step may change outside of tensors: the modules' numbers, and the other random generators."""
    numbers = [(k, v) for module in modules for k, v in vars(module).items() if isinstance(v, int | float)]
    generator = np.random.get_state()
    return repr(numbers), random.getstate(), generator[1].tobytes(), generator[2:]


class Saved:
    """The present content of some tensors' memory, and of torch's generators."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._wholes = [tensor.new_empty(0).set_(tensor.untyped_storage()) for tensor in tensors]
        self.values = [whole.clone() for whole in self._wholes]
        self._random = random_states(dict.fromkeys(whole.device for whole in self._wholes))
        self.random = list(self._random.values())

    def restore(self) -> None:
        for whole, value in zip(self._wholes, self.values, strict=True):
            whole.copy_(value)
        set_random_states(self._random)


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_flags(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in parts)
