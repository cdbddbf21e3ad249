"""The rate, the new options of an update, evaluations, the numbers in `info`, videos and plots."""

import dataclasses
import json
import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from objectives.cli import main
from objectives.networks import make_actor, make_critic
from objectives.recipes.ppo import LearningRate, PPOConfig, load_policy, loop, train
from objectives.recipes.run import RunError
from objectives_envs import make_env
from tests.envs.tasks import Echo
from tests.recipes.ppo.helpers import rows, tiny


def rates(kls, **options):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr=torch.tensor(1.0))
    rate, found = LearningRate(PPOConfig(frames=2048 * len(kls), **options), optimizer), []
    for iteration, kl in enumerate(kls):
        rate.begin(iteration)
        found.append(optimizer.param_groups[0]["lr"].item())
        rate.adapt(torch.tensor(kl))
    return found


def test_the_rate_follows_the_kl_within_its_bounds():
    steady = {"adaptive_lr": 0.1, "anneal_lr": False}
    found = rates([0.21, 0.19, 0.06, 0.04, 0.04, 0.04, 0.21, 0], lr=6e-3, **steady)
    assert found == pytest.approx([6e-3, 4e-3, 4e-3, 4e-3, 6e-3, 9e-3, 1e-2, 1e-2 / 1.5])
    assert rates([1, 1, 1], lr=1.2e-5, **steady) == pytest.approx([1.2e-5, 1e-5, 1e-5])
    assert rates([1, 0, 1, 0], lr=0.4, adaptive_lr=None) == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_an_adapted_rate_survives_a_resume(tmp_path):
    train(whole := tiny(tmp_path / "whole", adaptive_lr=1e-9, lr=0.009, anneal_lr=False))
    train(cut := dataclasses.replace(whole, out=tmp_path / "cut", frames=128))
    train(dataclasses.replace(cut, frames=192), resume=True)
    assert rows(cut.out) == rows(whole.out) and len({row["lr"] for row in rows(cut.out)}) > 1


@pytest.mark.parametrize("recompute", [False, True])
def test_each_epoch_has_the_targets_of_the_critic_as_it_then_is(tmp_path, monkeypatch, recompute):
    minibatches, errors = loop.Learner.minibatches, []

    def watched(self, rollout, epochs):
        for minibatch in minibatches(self, rollout, epochs):  # one for each epoch
            later = self.loss.terms["critic"].critic(rollout["next"].copy())["state_value"]
            target = rollout["next", "reward"] + 0.99 * later * ~rollout["next", "terminated"]
            errors.append((minibatch["value_target"].sum() - target.sum()).abs().item())
            yield minibatch

    monkeypatch.setattr(loop.Learner, "minibatches", watched)
    options = {"frames": 64, "minibatch_size": 64, "epochs": 3, "gae_lambda": 0.0}
    train(tiny(tmp_path, env=Echo, recompute_advantages=recompute, **options))
    assert [error < 1e-3 for error in errors] == [True, recompute, recompute]


def test_the_first_deviation_is_in_units_of_half_the_range():
    env = make_env("Pendulum-v1")
    assert make_actor(env, init_std=0.3)(env.reset())["scale"].item() == pytest.approx(0.6)


@pytest.mark.parametrize(("name", "function"), [("relu", torch.relu), ("elu", torch.nn.functional.elu)])
def test_the_activation_is_that_of_the_hidden_layers(name, function):
    env = make_env("CartPole-v1", num_envs=3)
    critic, state = make_critic(env, hidden=(5,), activation=name), env.reset()
    first, _, last, _ = critic.parameters()
    torch.testing.assert_close(
        critic(state)["state_value"], function(state["observation"] @ first.T) @ last.T
    )


def test_a_run_starts_only_from_one_with_the_same_activation(tmp_path):
    train(tiny(tmp_path / "first", frames=64, activation="elu"))
    with pytest.raises(RunError, match="--activation elu"):
        train(tiny(tmp_path / "second", init_from=tmp_path / "first"))


class Careless(Echo):
    """Draws from all three global generators."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, action * (random.random() + np.random.rand() + torch.rand(()).item()), *rest


def command(capsys, *arguments):
    status, printed = main(list(map(str, arguments))), capsys.readouterr()
    return json.loads(printed.out.splitlines()[-1]) if status == 0 else printed.err


def test_evaluating_changes_nothing_in_training_and_keeps_the_best_policy(tmp_path, capsys):
    options = {"env": Careless, "frames": 384, "lr": 0.3, "adaptive_lr": None}
    train(tiny(tmp_path / "plain", eval_episodes=0, **options))
    summary = train(tiny(run := tmp_path / "watched", eval_every=100, **options))
    assert [{k: v for k, v in row.items() if "eval" not in k} for row in rows(run)] == rows(
        tmp_path / "plain"
    )
    measured = {row["frames"]: row["eval_return"] for row in rows(run) if row["eval_return"] is not None}
    assert list(measured) == [128, 256, 320, 384] and measured[384] == summary["eval_return"]
    best = command(capsys, "evaluate", run, "--best")
    assert best["eval_return"] == summary["best_eval_return"] == max(measured.values())
    assert best["frames"] == max(measured, key=measured.get) == load_policy(run, best=True).version * 64 < 384
    assert command(capsys, "evaluate", run, "--episodes", 1)["eval_return_stderr"] is None
    assert "--episodes must be 1 or more" in command(capsys, "evaluate", run, "--episodes", 0)
    assert "--eval-every" in command(capsys, "evaluate", tmp_path / "plain", "--best", "--episodes", 1)


class Reports(Echo):
    """Pays 1 at the end if it succeeded."""

    def step(self, action):
        observation, reward, ended, cut, _ = super().step(action)
        success = np.bool_(reward > 0.5)
        info = {
            "is_success": success,
            "return": 7,
            "cost": {"fuel": 2.0 * ended},
            "text": "a",
            "xy": np.ones(2),
        }
        return observation, float(success and ended), ended, cut, info


@pytest.mark.parametrize(
    "options",
    [{"env": Reports}, {"env": Reports, "collector": "async", "workers": 1}]
    + [{"env": lambda m=mode: SyncVectorEnv([Reports] * 4, autoreset_mode=m)} for mode in AutoresetMode],
)
def test_the_numbers_in_the_last_info_get_columns(tmp_path, options):
    summary = train(tiny(tmp_path, frames=128, epochs=1, **options))
    assert summary["eval_success"] == summary["eval_return"]
    for row in rows(tmp_path):
        assert row["is_success"] == pytest.approx(row["return"]) and not {"text", "xy"} & row.keys()
        assert (row["info/return"], row["cost/fuel"]) == (7, 2)


def drawn(render_mode=None):
    return gymnasium.make("Pendulum-v1", max_episode_steps=6, render_mode=render_mode)


def test_a_video_has_a_picture_for_each_step(tmp_path, capsys):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    for name, env in {"drawn": drawn, "golf": "golf", "blind": Echo}.items():
        train(tiny(tmp_path / name, env=env, frames=64, epochs=1))
    for name, file in (("drawn", "a.mp4"), ("golf", "a.gif")):
        assert command(capsys, "evaluate", tmp_path / name, "--video", tmp_path / file)["video"]
        _, *pictures = ffmpeg.read_frames(str(tmp_path / file))
        assert len(set(pictures)) > 1 and (name == "golf" or len(pictures) == 6)
    assert "cannot draw" in command(capsys, "evaluate", tmp_path / "blind", "--video", tmp_path / "b.mp4")
    assert ".mp4" in command(capsys, "evaluate", tmp_path / "golf", "--video", tmp_path / "b.txt")


def test_runs_that_differ_only_in_their_seed_are_one_curve_with_a_band(tmp_path, capsys, monkeypatch):
    from matplotlib.figure import Figure

    runs = {"a": (0, 0.1, [1, 2, 3]), "b": (1, 0.1, [3, 6]), "c$^$": (0, 0.2, [5, 5, 5])}
    for name, (seed, lr, returns) in runs.items():
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(
            json.dumps(PPOConfig(seed=seed, lr=lr, out=folder).to_json() | {"format": 2})
        )
        lines = [f"{step},{10 * step},{value}" for step, value in enumerate(returns, 1)]
        (folder / "metrics.csv").write_text("\n".join(["iteration,frames,return", *lines, "9,90,"]))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    result = command(capsys, "plot", *(tmp_path / name for name in runs), "--out", tmp_path / "all.png")
    assert [curve["label"] for curve in result["curves"]] == ["lr=0.1, 2 runs", "lr=0.2"]
    (axes,) = figures[0].axes
    assert axes.lines[0].get_xydata().tolist() == [[10, 2], [20, 4]]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {1, 2, 3, 6}
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
    assert "columns are" in command(capsys, "plot", tmp_path / "a", "--column", "nope")
