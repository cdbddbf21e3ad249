"""What the scorers rely on when they run modules."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import objectives as o
from objectives.batch.view import BatchView
from objectives.scoring.modules import is_plain
from objectives.scoring.workspace import Workspace


@pytest.mark.parametrize(("inplace", "plain"), [(True, True), (False, False), ("empty", False)])
def test_only_a_module_that_writes_into_its_input_is_called_on_bare_tensors(inplace, plain):
    assert is_plain(TensorDictModule(torch.neg, ["x"], ["y"], inplace=inplace)) is plain


def test_the_leaves_under_a_key_are_its_tensors_at_any_depth_and_written_ones_come_first():
    batch = TensorDict(params={"a": [1.0], "inner": {"b": [2.0], "c": [3.0]}}, other=[4.0], batch_size=[1])
    view = BatchView(batch, o.Steps())
    space = Workspace(view, view.decisions())
    space.set(("params", "inner", "c"), torch.tensor([5.0]))
    found = {key[1:]: entry.tolist() for key, entry in space.leaves("params").items()}
    assert found == {("a",): [1], ("inner", "b"): [2], ("inner", "c"): [5]}
