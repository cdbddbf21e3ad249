"""Each private attribute that `objectives._utils.internals` touches still means what it is taken to mean."""

import ast
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule, set_composite_lp_aggregate
from torch import nn

import objectives
from objectives._utils import internals
from tests.actors import composite, linear, single

PACKAGE = Path(objectives.__file__).parent


def test_children_keeps_a_module_that_stands_twice():
    layer = nn.Tanh()
    assert list(internals.children(nn.ModuleList([layer, layer])).items()) == [("0", layer), ("1", layer)]


@pytest.mark.parametrize(
    "hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_every_kind_of_hook_is_seen(hook):
    layer = nn.Tanh()
    assert not internals.is_hooked(layer)
    getattr(layer, f"register_{hook}")(print)
    assert internals.is_hooked(layer)
    internals.clear_pre_hooks(layer)
    assert internals.is_hooked(layer) == (hook != "forward_pre_hook")


def test_inputs_by_name_or_with_options_are_seen():
    options = [
        ({"in_keys": ["a"]}),
        {"in_keys": {"x": "a"}},
        {"in_keys": ["a"], "get_kwargs": {"as_list": True}},
    ]
    modules = [TensorDictModule(nn.Tanh(), out_keys=["b"], **each) for each in options]
    assert [internals.takes_keywords(module) for module in modules] == [False, True, True]


@pytest.mark.parametrize("aggregated", [False, True])
@pytest.mark.parametrize(
    "make", [composite, lambda: single(linear("a", "logits", 2), torch.distributions.Categorical)]
)
def test_the_log_prob_keys_are_the_public_ones_under_either_setting(make, aggregated):
    with set_composite_lp_aggregate(aggregated):
        actor = make()
        expected = (actor.log_prob_keys, aggregated)
    assert internals.log_prob_keys(actor[-1]) == internals.log_prob_keys(actor) == expected


def test_a_compiled_module_gives_up_the_original():
    layer = nn.Linear(1, 1)
    assert internals.uncompiled(torch.compile(layer, backend="eager")) is internals.uncompiled(layer) is layer


def private(name):
    return name.startswith("_") and not name.endswith("__")


def test_an_underscore_name_is_used_only_in_the_folder_that_defines_it():
    defined, used = set(), set()
    for path in PACKAGE.rglob("*.py"):
        folder = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                defined.add((folder, node.name))
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined.add((folder, getattr(node, "attr", None) or node.id))
            elif isinstance(node, ast.Attribute) and private(node.attr) and path.name not in PRIVATE_FILES:
                used |= set() if ast.unparse(node.value) in ("self", "super()") else {(folder, node.attr)}
            elif isinstance(node, ast.ImportFrom) and f"objectives.{folder}" not in node.module:
                used |= {
                    ("", alias.name)
                    for alias in node.names
                    if private(alias.name) and path.name not in PRIVATE_FILES
                }
    assert sorted(used - defined) == []


PRIVATE_FILES = ("internals.py", "_internals.py")  # where other libraries' private names may be touched
