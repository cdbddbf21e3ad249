"""Taking work out of a traced step, without changing what it computes."""

from typing import Any

import torch
from torch import Tensor, fx

_aten = torch.ops.aten
_VIEWS = (_aten.t.default, _aten.view.default, _aten.expand.default)
_FILLS = (_aten.new_full.default, _aten.ones_like.default, _aten.scalar_tensor.default)
_ARITHMETIC = (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor)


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


def folded(module: fx.GraphModule, inputs: list[Tensor]) -> fx.GraphModule:
    """With all that is the same at every call made once, by running the graph on `inputs`.

    A tensor that the graph holds, such as a weight, changes in place. So its views are the same at every
    call, but nothing that is computed from it.
    """
    run = fx.Interpreter(module, garbage_collect_values=False)
    with torch.no_grad():
        run.run(*inputs)
    values, fixed = dict(run.env), set[fx.Node]()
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
    name = f"_held_{len(values)}"
    module.register_buffer(name, value)
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(name)
    values[node] = value
    return node
