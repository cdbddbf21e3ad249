"""Asynchronous sampling, several processes, and resuming."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

from objectives.cli import main
from objectives.lm import TokenSampler
from objectives.recipes.grpo.update import Update
from objectives.recipes.run import load_checkpoint
from tests.recipes.grpo.conftest import Folder

ADAPTIVE_KL = ["--kl-coef", "0.1", "--kl-target", "0.01"]


def test_both_collectors_share_the_update_and_the_metrics_names(train, monkeypatch):
    updates, update = [], Update.__call__
    monkeypatch.setattr(Update, "__call__", lambda *args: updates.append(1) or update(*args))
    in_turn, lagging = (train("--collector", mode, *ADAPTIVE_KL).metrics for mode in ("sync", "async"))

    assert len(updates) == 6
    assert list(in_turn) == list(lagging)
    first_steps = [{name: column[0] for name, column in run.items()} for run in (in_turn, lagging)]
    assert_close(*first_steps, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("collector", "versions"), [("sync", [0, 1, 2, 3]), ("async", [0, 0, 1, 2])])
def test_async_samples_with_the_weights_of_the_step_before(train, monkeypatch, collector, versions):
    sampled, trained, sample, update = [], [], TokenSampler.forward, Update.__call__

    def noting_sample(self, batch):
        if not self.greedy:
            sampled.append(self.scorer.model.lm_head.weight.sum().item())
        return sample(self, batch)

    def noting_update(self, buffer):
        trained.append(self._model.network.lm_head.weight.sum().item())
        return update(self, buffer)

    monkeypatch.setattr(TokenSampler, "forward", noting_sample)
    monkeypatch.setattr(Update, "__call__", noting_update)
    metrics = train("--collector", collector, "--steps", 4, "--max-log-prob-error", 9).metrics

    assert [trained.index(weights) for weights in sampled] == versions
    assert metrics["policy_age"] == [step - version for step, version in enumerate(versions)]
    assert [error > 1.001 for error in metrics["mean_seq_mult_prob_error"]] == metrics["policy_age"]


def test_the_guards_act_on_the_gap(train):
    plain = train("--collector", "async").metrics
    filtered = train(
        "--collector", "async", "--max-log-prob-error", plain["mean_seq_mult_prob_error"][1]
    ).metrics
    truncated = train("--collector", "async", "--max-correction", 1).metrics

    assert plain["num_masked_seqs"][1] == 0 < filtered["num_masked_seqs"][1]
    assert filtered["num_valid"][1] < plain["num_valid"][1]
    assert truncated["grad_norm"][1] != pytest.approx(plain["grad_norm"][1], rel=1e-2)


@pytest.mark.parametrize("options", [["--collector", "async"], ["--kl-in", "reward"]], ids=" ".join)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(train, monkeypatch, options):
    options = [*options, *ADAPTIVE_KL, "--steps", 5, "--minibatches", 2]
    unbroken, updates, update = train(*options), [], Update.__call__

    def stop_in_the_second(*args):
        updates.append(1)
        if len(updates) == 2:
            signal.raise_signal(signal.SIGTERM)
        return update(*args)

    monkeypatch.setattr(Update, "__call__", stop_in_the_second)
    broken = train(*options, status=128 + signal.SIGTERM)
    assert broken.metrics["iteration"] == [1, 2]
    assert main(["resume", str(broken.path)]) == 0

    assert len(updates) == 5
    assert broken.metrics == unbroken.metrics
    assert_close(broken.weights, unbroken.weights, atol=0, rtol=0)
    assert {**broken.summary, "seconds": 0} == {**unbroken.summary, "seconds": 0}


def test_torchrun_trains_one_model_on_uneven_shares(tiny, train, tmp_path):
    options = [
        "--prompts-per-step",
        "3",
        "--steps",
        "15",
        "--collector",
        "async",
        "--micro-batch-tokens",
        "60",
    ]
    options += [*ADAPTIVE_KL, "--kl-in", "reward", "--kl-target", "5", "--refill", "--refill-tries", "1"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "objectives", "train", "grpo"]
    subprocess.run(
        [*launch, *tiny, *options, "--out", tmp_path / "shared"],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    shared, alone = Folder(tmp_path / "shared"), train(*options)

    assert len(load_checkpoint(shared.path)["per_rank"]) == 2
    assert list(shared.metrics) == list(alone.metrics)
    assert shared.metrics["num_valid"][0] == pytest.approx(24 * shared.metrics["answer_tokens"][0])
    assert (shared.path / "answers_before.jsonl").read_text() == (
        alone.path / "answers_before.jsonl"
    ).read_text()
    assert shared.summary["eval_return"] > 0.8
