"""`make gpu` gives one table, whatever happens to its jobs."""

import importlib
import sys
import time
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


def test_the_jobs_stop_when_the_time_for_all_is_over(gpu, tmp_path):
    table, start = tmp_path / "gpu.md", time.monotonic()
    jobs = [gpu.Job(name, ["-c", "import time; time.sleep(60)"], 60) for name in ("first", "second")]
    assert not gpu.run_all(jobs, table, 0.2)
    assert time.monotonic() - start < 30 and table.read_text().count("| OUT OF TIME |") == 2


def test_the_small_jobs_have_the_options_of_the_real_ones(gpu):
    """So that a run without a GPU finds an option that a script has lost."""
    for real, small in zip(gpu.jobs(80, Path()), gpu.jobs(None, Path()), strict=True):
        only_real = {word for word in real.arguments if word.startswith("--")} - set(small.arguments)
        assert not only_real, real.name


def test_trl_trains_on_one_of_two_gpus(gpu, monkeypatch, tmp_path):
    pytest.importorskip("trl")
    step = importlib.import_module("grpo_step")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = step.GRPOConfig(model=step.save_random_model(str(tmp_path), [], "tiny"), device="cuda")
    peer = step.build_peer(config, step.ROWS["even"], str(tmp_path))
    assert peer.args.train_batch_size == config.answers_per_step


def test_it_says_when_there_is_no_gpu(gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "sees no CUDA device" in capsys.readouterr().err
