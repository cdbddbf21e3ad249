"""Lets a replay write small results into tensors that it keeps, whose views then need no operation."""

import torch
from torch import Tensor

from objectives._utils.internals import writing_overload
from objectives.tracing.recording import Operation, Recording

_MOST_KEPT = 2**16  # elements; larger results would add up in memory, and gain nothing


def reusing_memory(recording: Recording) -> tuple[list[Operation], dict[str, Tensor]]:
    """Return operations that compute what the recording's do, and the kept tensors by name."""
    layouts, operations, kept = recording.layouts, list[Operation](), dict[str, Tensor]()
    keepable = _keepable(recording)
    for operation in recording.operations:
        name, makes = operation.targets, operation.makes
        shows_kept = makes and all(each in layouts and layouts[each].base in kept for each in makes)
        if shows_kept and not operation.has_effect:
            for each in makes:
                base, _, offset, shape, stride, dtype = layouts[each]
                memory = kept[base].untyped_storage()
                kept[each] = kept[base].new_empty(0, dtype=dtype).set_(memory, offset, shape, stride)
            continue
        if name in keepable and not operation.has_effect and (out := writing_overload(operation.function)):
            _, device, _, shape, stride, dtype = layouts[name]
            kept[name] = torch.empty_strided(shape, stride, dtype=dtype, device=device)
            arguments = f"{operation.arguments}, {out[1]}={name}"
            operation = operation._replace(function=out[0], arguments=arguments, targets="_")
        # To read a view is to read its base, which must therefore be computed.
        reads = [layouts[each].base if each in kept else each for each in operation.reads]
        operations.append(operation._replace(reads=reads))
    return operations, kept


def _keepable(recording: Recording) -> set[str]:
    """The small results that nobody can hold on to, as the caller or an optimiser could."""
    layouts = recording.layouts
    foreign = [each for each in recording.operations if getattr(each.function, "namespace", None) != "aten"]
    leaving = {*recording.result_reads, *(name for each in foreign for name in each.reads)}
    bases = {name for name, layout in layouts.items() if layout.base == name and layout.offset == 0}
    small = {name for name in bases if layouts[name].shape.numel() <= _MOST_KEPT}
    return small - {layouts[name].base for name in leaving if name in layouts}
