"""Each private attribute that `objectives._utils.internals` touches still means what it is taken to mean."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, set_composite_lp_aggregate
from torch import nn
from torchrl.data import ReplayBuffer
from torchrl.modules import MaskedCategorical

import objectives
from objectives._utils import internals
from tests.actors import composite, linear, single

PACKAGE = Path(objectives.__file__).parent


def test_the_quick_ways_into_and_out_of_a_tensordict_equal_the_public_ones():
    made = internals.scalars({"a": torch.tensor(2.0)})
    assert made.shape == () and made.to_dict() == {"a": 2} and torch.stack([made, made]).shape == (2,)
    made["b", "c"] = torch.tensor(3.0)
    assert all(
        internals.lookup(made, key) is made.get(key, None) for key in ("a", "x", ("b", "c"), ("x", "c"))
    )


def test_a_lookup_goes_through_a_lazy_stack():
    batch = TensorDict(next=lazy_stack([TensorDict(a=1.0), TensorDict(a=2.0)]), batch_size=[2])
    assert internals.lookup(batch, ("next", "a")).tolist() == [1, 2]
    assert internals.lookup(batch, ("next", "b")) is None


def test_the_bases_of_dropout_and_batch_norm_and_a_distributions_indices_are_found():
    assert isinstance(nn.Dropout2d(), internals.DROPOUTS) and isinstance(
        nn.SyncBatchNorm(2), internals.BATCH_NORMS
    )
    logits, indices = torch.zeros(3), torch.tensor([2, 0])
    assert internals.allowed_indices(MaskedCategorical(logits, indices=indices)) is indices
    assert internals.allowed_indices(MaskedCategorical(logits, mask=logits == 0)) is None


def test_an_assertion_on_the_host_raises_the_given_error():
    internals.assert_on_device(torch.tensor(True), KeyError("no"))
    with pytest.raises(KeyError, match="no"):
        internals.assert_on_device(torch.tensor(False), KeyError("no"))


def test_a_transform_can_tell_that_a_buffer_is_read():
    seen = []
    buffer = ReplayBuffer(transform=lambda batch: seen.append(internals.is_read_from_a_buffer()) or batch)
    buffer.extend([torch.ones(2)])
    buffer.sample(1), buffer[:1]
    assert seen == [True, True] and not internals.is_read_from_a_buffer()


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


def test_the_arguments_that_an_operator_writes_include_batch_norms_statistics():
    aten = torch.ops.aten
    assert internals.written_arguments(aten.add_.Tensor) == [(0, "self")]
    assert internals.written_arguments(aten.view.default) == []
    assert internals.written_arguments(aten.native_batch_norm.default) == [
        (3, "running_mean"),
        (4, "running_var"),
    ]


@pytest.mark.parametrize("name", ["add", "new_full", "hardtanh", "linalg_vector_norm"])
def test_an_operator_has_a_binding_under_its_own_name(name):
    assert hasattr(torch.ops.aten, name) and any(hasattr(space, name) for space in internals.BINDINGS)


def test_below_autograd_no_graph_is_built_and_results_are_ordinary_tensors():
    weight = torch.ones(2, requires_grad=True)
    with internals.below_autograd():
        doubled = weight * 2
    assert not doubled.requires_grad and doubled.add_(1).tolist() == [3, 3]


def private(name):
    return name.startswith("_") and not name.endswith("__")


def underscore_names():
    """For each, the folders that define it, and the files that take it from another object or module."""
    defined, used = defaultdict(set), defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE)
        defined[file.stem].add(file.parts[0])
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(file.parts[0])
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined[getattr(node, "attr", None) or node.id].add(file.parts[0])
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                used[node.attr].add(file)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    used[alias.name].add(file)
    used.pop("_replace", None)  # a public method of named tuples
    return [(name, defined[name], files) for name, files in used.items() if private(name)]


def test_our_underscore_names_stay_in_their_folder_and_other_libraries_in_one_file():
    names = [(name, homes, files - {Path("migrations.py")}) for name, homes, files in underscore_names()]
    assert [name for name, homes, files in names if homes and {file.parts[0] for file in files} - homes] == []
    assert [name for name, homes, files in names if not homes and len(files) > 1] == []
