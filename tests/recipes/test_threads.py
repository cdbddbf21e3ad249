"""The threads of a run: chosen by its networks, unless the user says otherwise, and kept by a resume."""

import json

import pytest
import torch

from objectives.cli import main
from objectives.recipes.grpo.model.state import TrainedWeights
from objectives.recipes.run import Run
from objectives.recipes.run.threads import fitting_threads
from tests.recipes.ppo.conftest import without_curves as without_curves
from tests.recipes.ppo.helpers import flags


@pytest.fixture(autouse=True)
def threads(monkeypatch):
    """Torch as it starts on eight cores."""
    now = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: now[0])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: now.__setitem__(0, count))
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return now


@pytest.fixture
def used(monkeypatch):
    """Runs the command, and gives the thread counts at its iterations."""
    seen, log = set(), Run.log
    monkeypatch.setattr(Run, "log", lambda *args: seen.add(torch.get_num_threads()) or log(*args))

    def run(*arguments):
        seen.clear()
        assert main([*map(str, arguments)]) == 0
        assert torch.get_num_threads() == 8
        return seen

    return run


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"hidden": 30_000}, 3), ({"threads": 5}, 5), ({"threads": 0}, 8)]
)
def test_a_run_chooses_its_threads_and_resumes_with_them(used, tmp_path, monkeypatch, options, expected):
    assert used("train", "ppo", *flags(out=tmp_path, frames=64, **options), "--no-trace") == {expected}
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert used("resume", tmp_path, "--frames", 128) == {expected}
    assert used("resume", tmp_path, "--frames", 192, "--threads", 2) == {2}
    assert used("resume", tmp_path, "--frames", 256) == {expected}


def test_the_variable_is_respected(used, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert used("train", "ppo", *flags(out=tmp_path), "--no-trace") == {8}


def test_a_run_that_stored_no_threads_had_all_cores(used, tmp_path):
    used("train", "ppo", *flags(out=tmp_path, frames=64), "--no-trace")
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["threads"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert used("resume", tmp_path, "--frames", 128) == {8}


def test_frozen_weights_count_and_workers_keep_their_cores():
    large = TrainedWeights(torch.nn.Linear(4096, 4096, device="meta").requires_grad_(False))
    assert [fitting_threads([large], busy_cores) for busy_cores in (0, 3, 20)] == [8, 5, 1]


def test_a_negative_number_is_refused(tmp_path, capsys):
    assert main(["train", "ppo", *flags(out=tmp_path, threads=-1)]) != 0
    assert "--threads" in capsys.readouterr().err
