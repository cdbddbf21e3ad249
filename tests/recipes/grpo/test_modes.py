"""Asynchronous sampling, several processes, and resuming."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

from objectives.cli import main
from objectives.recipes.run import load_checkpoint
from tests.recipes.grpo import rewards
from tests.recipes.grpo.conftest import Folder

ADAPTIVE_KL = ["--kl-coef", "0.1", "--kl-target", "0.01"]


def test_both_collectors_take_the_same_first_step_and_report_the_same_metrics(train):
    in_turn, lagging = (train("--collector", mode, *ADAPTIVE_KL).metrics for mode in ("sync", "async"))

    assert list(in_turn) == list(lagging)
    first_steps = [{name: column[0] for name, column in run.items()} for run in (in_turn, lagging)]
    assert_close(*first_steps, atol=1e-4, rtol=1e-4)


def test_async_samples_with_the_weights_of_the_step_before(train):
    options = ["--steps", 4, "--max-log-prob-error", 9]
    in_turn, lagging = (train("--collector", mode, *options).metrics for mode in ("sync", "async"))
    untrained = train(*options, "--lr", 1e-30).metrics

    assert (in_turn["policy_age"], lagging["policy_age"]) == ([0, 0, 0, 0], [0, 1, 1, 1])
    for metrics in (in_turn, lagging):
        assert [error > 1.001 for error in metrics["mean_seq_mult_prob_error"]] == metrics["policy_age"]
    assert lagging["reward"][1] == untrained["reward"][1] != in_turn["reward"][1]
    assert lagging["reward"][2] != untrained["reward"][2]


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
    unbroken, calls, sevens = train(*options), [], rewards.sevens

    def stops_the_run_in_the_second_step(prompt, completion, answer):
        calls.append(1)
        if len(calls) == 5 + 32 + 1:
            signal.raise_signal(signal.SIGTERM)
        return sevens(prompt, completion, answer)

    monkeypatch.setattr(rewards, "sevens", stops_the_run_in_the_second_step)
    broken = train(*options, status=128 + signal.SIGTERM)
    assert broken.metrics["iteration"] == [1, 2]
    assert main(["resume", str(broken.path)]) == 0

    assert len(calls) == 5 + 5 * 32 + 5  # no step was taken twice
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
