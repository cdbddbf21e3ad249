"""A traced update gives the eager result, whatever a copied loop puts into it."""

import random

import pytest
import torch
from torch import nn

from objectives.recipes.ppo import loop, train
from objectives.recipes.ppo.update import Update
from tests.recipes.ppo.helpers import tiny
from tests.recipes.ppo.test_update import assert_same_run


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x.unsqueeze(-1))[0][:, -1]


class WarmsUp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += torch.is_grad_enabled()
        return x * (1.0 if self.calls < 7 else 2.0)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


NETWORKS = {
    "lstm": (Lstm, None),
    "batch norm and dropout": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3)), True),
    "a counter": (WarmsUp, False),
    "a branch": (lambda: Applies(lambda x: x * 2 if x[0, 0] > 0 else x), False),
    "a list": (lambda: Applies(lambda x: x * 2 if x[0].tolist()[0] > 0 else x), False),
    "Python's chance": (lambda: Applies(lambda x: x * 2 if random.random() < 0.2 else x), False),
}


@pytest.fixture(autouse=True)
def without_evaluation(monkeypatch):
    monkeypatch.setattr(loop, "measure", lambda *_, **__: {})


def both(tmp_path, capsys, **options):
    """Train both ways, compare, and say whether the trace was kept."""
    for trace in (False, True):
        train(tiny(tmp_path / str(trace), env="CartPole-v1", frames=128, trace=trace, lr=0.02, **options))
    assert_same_run(tmp_path / "True", tmp_path / "False", rtol=1e-4, atol=1e-5)
    messages = capsys.readouterr().err.count("the update runs eagerly")
    assert messages <= 1
    return messages == 0


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_gives_the_eager_result(tmp_path, capsys, name):
    make, traced = NETWORKS[name]
    assert traced in (None, both(tmp_path, capsys, network=lambda spec: make()))


def halve_number(loss):
    loss.terms["objective"].surrogate.eps /= 4


def replace_tensor(loss):
    loss.terms["critic"].coef = torch.as_tensor(loss.terms["critic"].coef) / 2


def change_in_place(loss):
    loss.terms["critic"].coef = torch.as_tensor(loss.terms["critic"].coef).div_(2)


@pytest.mark.parametrize(
    ("change", "traced"), [(halve_number, False), (replace_tensor, False), (change_in_place, True)]
)
def test_a_schedule_is_followed(tmp_path, capsys, monkeypatch, change, traced):
    call = Update.__call__
    monkeypatch.setattr(Update, "__call__", lambda self, buffer: change(self._loss) or call(self, buffer))
    assert both(tmp_path, capsys) == traced


def test_the_built_in_memory_is_traced(tmp_path, capsys):
    assert both(tmp_path, capsys, memory="lstm", slice_length=2)
