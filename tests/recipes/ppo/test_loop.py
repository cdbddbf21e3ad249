import dataclasses
import itertools

import pytest
import torch

from objectives.cli import main
from objectives.recipes.ppo import (
    MAPPOConfig,
    collection,
    episode_returns,
    evaluate,
    load_policy,
    loop,
    train,
)
from objectives.recipes.run import Run, RunError, load_checkpoint
from objectives_envs import GymBatch, make_env
from tests.envs.test_gym_batch import Counter
from tests.recipes.ppo.helpers import faulty, flags, rows, tiny


class Crash(Exception):
    pass


def crash_in(iteration, config, monkeypatch):
    log = Run.log

    def crashing(run, metrics):
        if run.iteration == iteration:
            raise Crash
        log(run, metrics)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Run, "log", crashing)
        train(config)


def test_it_learns(tmp_path):
    sizes = {"frames": 6144, "num_envs": 16, "frames_per_batch": 1024, "minibatch_size": 256, "epochs": 8}
    summary = train(tiny(tmp_path, env="CartPole-v1", hidden=(32,), lr=1e-2, trace=True, **sizes))
    returns = [row["return"] for row in rows(tmp_path)]
    assert returns[-1] > 2.5 * returns[0] and summary["eval_return"] > 100


def test_the_first_ratio_of_every_batch_is_1(tmp_path):
    train(tiny(tmp_path, tanh=True, epochs=1, minibatch_size=64, lr=0.3))
    assert all(abs(row["kl_approx"]) < 1e-6 and row["clip_fraction"] == 0 for row in rows(tmp_path))


def test_flagged_steps_leave_the_loss_and_are_counted(tmp_path):
    train(tiny(tmp_path))
    assert sum(row["num_mask_sample_filtered"] for row in rows(tmp_path)) > 0
    assert all(row["num_valid"] + row["num_mask_sample_filtered"] == 64 for row in rows(tmp_path))


@pytest.mark.parametrize(("anneal_lr", "shares"), [(True, [1, 2 / 3, 1 / 3]), (False, [1, 1, 1])])
def test_the_learning_rate_falls_linearly(tmp_path, anneal_lr, shares):
    train(tiny(tmp_path, lr=0.01, anneal_lr=anneal_lr, adaptive_lr=None))
    assert [row["lr"] for row in rows(tmp_path)] == pytest.approx([0.01 * share for share in shares])


def test_a_short_last_minibatch_and_frames_that_do_not_divide_are_trained_on(tmp_path):
    summary = train(tiny(tmp_path, env="CartPole-v1", frames=65, minibatch_size=63))
    assert summary["frames"] == 128 and [row["num_valid"] for row in rows(tmp_path)] == [64, 64]


def test_mappo_makes_a_decision_for_each_agent(tmp_path):
    train(tiny(tmp_path, MAPPOConfig, env="vmas:balance", frames=64, kl_target=0.01))
    assert rows(tmp_path)[0]["num_valid"] == 64 * 3
    assert evaluate(tiny(tmp_path, MAPPOConfig, env="vmas:balance"))["frames"] == 64


@pytest.mark.parametrize("trace", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, trace):
    config = tiny(tmp_path / "broken", frames=240, frames_per_batch=60, minibatch_size=30, kl_target=1e-5)
    config = dataclasses.replace(config, checkpoint_seconds=0, trace=trace)
    expected = train(dataclasses.replace(config, out=tmp_path / "whole"))
    crash_in(2, config, monkeypatch)
    summary = train(config, resume=True)
    assert rows(config.out) == rows(tmp_path / "whole")
    assert all(summary[name] == expected[name] for name in ("eval_return_before", "eval_return"))


def test_the_saved_policy_repeats_the_summarys_return(tmp_path):
    summary, policy = train(tiny(tmp_path)), load_policy(tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "policy.pt", weights_only=True), policy.state_dict())
    assert (
        episode_returns(make_env("golf", num_envs=4, seed=0), policy).mean().item() == summary["eval_return"]
    )


def test_each_copy_counts_once_in_an_evaluation():
    lengths = itertools.cycle([1, 7])
    env = GymBatch(lambda: Counter(length=next(lengths)), 2)
    assert episode_returns(env, env.rand_action).tolist() == [1, 7]


@pytest.mark.parametrize("trace", [False, True])
def test_a_non_finite_loss_stops_the_run_and_never_reaches_a_checkpoint(tmp_path, monkeypatch, trace):
    monkeypatch.setattr(collection, "require_finite", lambda rollout, *_, **__: rollout)
    with pytest.raises(RunError, match=r'not finite.*"advantage"'):
        train(tiny(tmp_path, env=faulty("Nan"), checkpoint_seconds=0, trace=trace))
    saved = load_checkpoint(tmp_path)
    assert saved["iteration"] == len(rows(tmp_path)) == 2
    assert all(tensor.isfinite().all() for tensor in saved["shared"]["loss"].values())


@pytest.mark.parametrize(
    "options",
    [
        {"kl_target": 0.01, "entropy_coef": 0.01, "value_clip": 0.2},
        {"env": "CartPole-v1", "bf16": True},
        {"env": "Pendulum-v1", "tanh": True, "normalize_observations": False},
        {"env": "vmas:balance", "config_class": MAPPOConfig},
    ],
    ids=["golf", "bf16", "tanh", "mappo"],
)
def test_a_sound_first_batch_raises_no_alarm(tmp_path, monkeypatch, capsys, options):
    monkeypatch.setattr(loop, "measure", lambda *_, **__: {})  # whole episodes take long
    train(tiny(tmp_path, frames=64, **options))
    assert "audit" not in capsys.readouterr().err


def test_a_fault_in_the_first_batch_ends_the_command_with_its_cause(tmp_path, monkeypatch, capsys):
    build_actors = loop.build_actors

    def with_dropout(*args, **kwargs):
        actor = build_actors(*args, **kwargs)[None]
        actor[0].trunk = torch.nn.Sequential(actor[0].trunk, torch.nn.Dropout(0.5))
        actor[0].heads[0].layer.weight.data.normal_()
        return {None: actor}

    monkeypatch.setattr(loop, "build_actors", with_dropout)
    assert main(["train", "ppo", *flags(out=tmp_path, env="CartPole-v1")]) == 1
    assert "Dropout" in capsys.readouterr().err
