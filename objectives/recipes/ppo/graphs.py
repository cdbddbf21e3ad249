"""Taking work out of a traced step, without changing what it computes."""

import copy
from typing import Any

import torch
from torch import Tensor, fx

_aten = torch.ops.aten
_VIEWS = (_aten.t.default, _aten.view.default, _aten.expand.default)
_FILLS = (_aten.new_full.default, _aten.ones_like.default, _aten.scalar_tensor.default)
_ARITHMETIC = (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor)
_RESHAPING = (torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)  # a kept tensor has one shape for good
_MOST_KEPT = 2**16  # elements; keeping larger results would add up in memory


def pruned(module: fx.GraphModule) -> fx.GraphModule:
    """Without what does nothing once the backward pass is written out."""
    for node in reversed(module.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":
            module.graph.erase_node(node)
        elif node.target is _aten.detach.default:
            node.replace_all_uses_with(node.args[0])
        elif node.target is _aten.t.default and node.args[0].target is _aten.t.default:
            node.replace_all_uses_with(node.args[0].args[0])
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """Another graph on the same tensors."""
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def without_results(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that makes the same changes, and leaves out all that leads only to the results."""
    module = copied(module)
    module.graph.output_node().args = ((),)
    return pruned(module)


def folded(module: fx.GraphModule, inputs: list[Tensor]) -> fx.GraphModule:
    """With all that is the same at every call made once, by running the graph on `inputs`.

    A tensor that the graph holds, such as a weight, changes in place. So its views are the same at every
    call, but nothing that is computed from it.
    """
    values, fixed = _values(module, inputs), set[fx.Node]()
    for node in list(module.graph.nodes):
        if node.target is _aten.view.default:
            _shorten_view(node, values)
        if node.target in _VIEWS and node.args[0].op == "get_attr":
            node.replace_all_uses_with(_hold(module, node, values[node], values))
        elif _is_fixed(node, fixed):
            fixed.add(held := _hold(module, node, values[node], values))
            node.replace_all_uses_with(held)
        elif node.target in _ARITHMETIC and not isinstance(node.args[1], fx.Node):
            first = values[node.args[0]]
            if first.dtype is torch.float32:  # a Python number is made a tensor, and cast, at every call
                node.update_arg(1, _hold(module, node, first.new_tensor(node.args[1]), values))
    return pruned(module)


def preallocated(module: fx.GraphModule, inputs: list[Tensor]) -> fx.GraphModule:
    """With each small result written into a tensor that the graph keeps, whose views are then made once.

    That spares a small step about an eighth of its time. The graph's outputs are copies.
    """
    nodes: list[Any] = list(module.graph.nodes)
    if any(tag in _RESHAPING for node in nodes for tag in getattr(node.target, "tags", ())):
        return module
    values = _values(module, inputs)
    for node in nodes:
        value = values[node]
        if not isinstance(value, Tensor) or not hasattr(node.target, "_schema"):
            continue
        if node.target.is_view and node.args[0].op == "get_attr":
            node.replace_all_uses_with(_hold(module, node, value, values))
        elif value.numel() <= _MOST_KEPT and (writer := _writing_overload(node.target)):
            node.replace_all_uses_with(kept := _hold(module, node, value, values))
            node.target = writer
            node.update_kwarg(writer._schema.arguments[-1].name, kept)
    with module.graph.inserting_before(output := nodes[-1]):
        output.args = fx.map_arg(output.args, lambda result: module.graph.call_method("clone", (result,)))
    return pruned(module)


def _writing_overload(operator: Any) -> Any:
    """The overload with the same arguments and one more for the result, unless it would only copy that."""
    wanted = [(each.name, each.type, False) for each in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        other = getattr(operator.overloadpacket, name)
        found = [(each.name, each.type, each.is_out) for each in other._schema.arguments]
        if found[:-1] == wanted and found[-1:] and found[-1][2] and torch.Tag.generated not in other.tags:
            return other
    return None


def _values(module: fx.GraphModule, inputs: list[Tensor]) -> dict[fx.Node, Any]:
    run = fx.Interpreter(module, garbage_collect_values=False)
    with torch.inference_mode():  # its tensors keep no version counter
        run.run(*inputs)
    return dict(run.env)


def _shorten_view(node: Any, values: dict[fx.Node, Any]) -> None:
    if node.args[0].target is _aten.view.default:
        node.update_arg(0, node.args[0].args[0])
    if values[node].shape == values[node.args[0]].shape:
        node.replace_all_uses_with(node.args[0])


def _is_fixed(node: fx.Node, fixed: set[fx.Node]) -> bool:
    """Whether the node's value depends on no data, and no user could write into it."""
    constant = node.target in _FILLS or (node.target in _ARITHMETIC and set(node.all_input_nodes) <= fixed)
    return constant and all(map(_only_reads, node.users))


def _only_reads(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and all(argument.alias_info is None for argument in schema.arguments)


def _hold(module: fx.GraphModule, before: fx.Node, value: Tensor, values: dict[fx.Node, Any]) -> fx.Node:
    name = f"_held_{id(value)}"
    module.register_buffer(name, value)
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(name)
    values[node] = value
    return node
