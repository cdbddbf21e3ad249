"""`make gpu` gives one table, whatever happens to its jobs."""

import importlib
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu")


def test_a_job_that_fails_or_hangs_is_a_row(gpu, tmp_path):
    table = tmp_path / "gpu.md"
    table.touch()
    jobs = [
        gpu.Job("offline", ["-c", "import os; print(os.environ['HF_HUB_OFFLINE'], 'test')"], 60),
        gpu.Job("broken", ["-c", "raise ValueError('a | b')"], 60),
        gpu.Job("slow", ["-c", "import time; time.sleep(600)"], 0.1),
    ]
    assert [gpu.run(job, table) for job in jobs] == [True, False, False]
    passed, failed, slow = table.read_text().splitlines()
    assert "| passed |" in passed and passed.endswith("1 test |")
    assert "| FAILED |" in failed and failed.endswith(r"ValueError: a \| b |")
    assert "| OUT OF TIME |" in slow


def test_the_jobs_fit_into_ten_minutes(gpu):
    assert sum(job.seconds for job in gpu.jobs(80, Path("gpu.md"))) < 590


def test_it_says_when_there_is_no_gpu(gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "sees no CUDA device" in capsys.readouterr().err
