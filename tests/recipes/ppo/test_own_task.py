"""The command on environments and networks that users bring."""

import dataclasses
import json
import random
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from objectives.cli import main
from objectives.recipes.ppo import MAPPOConfig, PPOConfig, evaluate, load_policy, loop, team_metrics, train
from objectives.recipes.run import Run, RunError, load_checkpoint
from tests.envs.tasks import ROCKFALL, VAULT, Echo, Masked, Rockfall
from tests.envs.test_zoo_batch import Scripted
from tests.recipes.ppo.helpers import faulty, flags, rows, tiny
from tests.recipes.ppo.test_loop import crash_in
from tests.recipes.ppo.test_true_returns import Curriculum


def buffers_of(config, monkeypatch):
    """The batches that a run trains on, as it shows them to the audit."""
    seen, audit = [], Run.audit
    monkeypatch.setattr(Run, "audit", lambda run, loss, b: seen.append(b.clone()) or audit(run, loss, b))
    train(config)
    return seen


@pytest.mark.parametrize("network", ["auto", "mlp"])
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_a_forbidden_action_is_never_chosen_and_the_loss_scores_with_the_mask(tmp_path, source, network):
    train(tiny(tmp_path, env=Masked, env_kwargs={"source": source}, network=network, entropy_coef=0.1))
    assert all(row["entropy"] == 0 and row["kl_approx"] == 0 for row in rows(tmp_path))  # there is no choice


def test_a_file_with_arguments_trains_and_evaluates_from_another_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(
        "import gymnasium, torch\n"
        "def make(steps):\n    return gymnasium.make('Pendulum-v1', max_episode_steps=steps)\n"
        "def network(spec):\n    return torch.nn.Linear(spec.shape[0], 5)\n"
    )
    monkeypatch.chdir(tmp_path)
    options = flags(out="run", env="mine.py:make", network="mine.py:network", env_kwargs='{"steps": 4}')
    assert main(["train", "ppo", *options, "--no-trace"]) == 0
    monkeypatch.chdir(tmp_path / "run")
    assert main(["evaluate", "."]) == 0
    trained, evaluated = (json.loads(line) for line in capsys.readouterr().out.splitlines() if line[0] == "{")
    assert trained["eval_return"] == evaluated["eval_return"] and rows(".")[0]["episodes"] == 16
    assert load_policy(".").body.encoder.module.weight.shape == (5, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "nowhere.py:make"}, "there is no file nowhere.py"),
        ({"env": "gymnasium:nothing"}, "has no attribute 'nothing'"),
        ({"env": VAULT, "env_kwargs": '{"dely": 1}'}, "unexpected keyword argument 'dely'"),
        ({"env_kwargs": "{delay: 1}"}, "must be a JSON object"),
        ({"env_kwargs": "[1]"}, "must be a JSON object"),
        ({"network": "cnn"}, "A CNN needs an image"),
        ({"network": "resnet"}, "--network must be"),
        ({"network": "torch.nn:Identity", "env": VAULT}, "must give a tensor"),
        ({"memory": "gru", "slice_length": 5}, "multiple of --slice-length"),
        ({"init_from": "nowhere"}, "holds no run"),
        ({"lr": 1e39}, "--lr must be at most"),
    ],
)
def test_a_bad_option_gets_one_line_and_leaves_no_folder(tmp_path, capsys, options, message):
    assert main(["train", "ppo", *flags(out=tmp_path / "run", **options)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


def test_a_lambda_and_a_folder_as_text_work_from_python(tmp_path):
    config = tiny(str(tmp_path / "a"), env=lambda: Echo(), frames=64)
    assert train(config)["eval_return"] == evaluate(config)["eval_return"]
    assert load_policy(config.out, env=Echo).act(np.zeros(3)) in (0, 1)


def test_the_buffer_holds_bytes_masks_and_slices_with_their_states(tmp_path, monkeypatch, capsys):
    config = tiny(tmp_path, env=VAULT, memory="lstm", slice_length=8, env_kwargs={"delay": 4}, frames=128)
    last = buffers_of(config, monkeypatch)[-1]
    assert last.shape == (8, 8) and last["observation", "view"].dtype == torch.uint8
    begins = last["observation", "view"].flatten(2).bool().any(-1)  # when the lamp shines
    assert torch.equal(last["is_init"].squeeze(-1), begins) and not begins[:, 0].all()
    assert torch.equal(last["recurrent_state"].any(-1), ~begins) and "audit" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "recipe", "memory"),
    [(VAULT, PPOConfig, "gru"), (ROCKFALL, MAPPOConfig, "lstm")],
    ids=["one", "many"],
)
def test_slices_score_as_the_whole_rollout_did(tmp_path, env, recipe, memory):
    sizes = {"epochs": 1, "minibatch_size": 64, "slice_length": 2, "frames": 128}
    train(tiny(tmp_path, recipe, env=env, memory=memory, lr=0.1, **sizes))
    assert all(abs(row["kl_approx"]) < 1e-6 for row in rows(tmp_path))


def test_memory_solves_what_needs_it(tmp_path):
    class Cue(gymnasium.Env):
        observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.cue, self.time = self.np_random.integers(2), 0
            return np.float32([2 * self.cue - 1]), {}

        def step(self, action):
            self.time += 1
            return np.float32([0]), float(self.time == 3 and action == self.cue), self.time == 3, False, {}

    sizes = {"frames": 2304, "num_envs": 32, "frames_per_batch": 256, "minibatch_size": 128, "epochs": 4}
    assert (
        train(tiny(tmp_path, env=Cue, memory="gru", lr=0.02, eval_episodes=32, **sizes))["eval_return"] == 1
    )


def test_num_valid_is_the_living_agents_steps(tmp_path):
    train(tiny(tmp_path, MAPPOConfig, env=Scripted, frames_per_batch=24, frames=48))
    assert [row["num_valid"] for row in rows(tmp_path)] == [4 * 2 * (2 + 1 + 1)] * 2


def test_each_group_learns_and_the_critics_see_the_state(tmp_path, monkeypatch, capsys):
    acted = []

    class Counted(Rockfall):
        def step(self, actions):
            acted.append(list(actions))
            return super().step(actions)

    monkeypatch.setattr(loop, "measure", lambda *_, **__: {})
    cars, drones = buffers_of(tiny(tmp_path, MAPPOConfig, env=Counted, frames=64), monkeypatch)
    (row,) = rows(tmp_path)
    assert row["num_valid"] == sum(map(len, acted)) < 4 * 64 and "audit" not in capsys.readouterr().err
    assert row["drone/num_valid"] == sum("drone_0" in agents for agents in acted)
    assert "state" in cars and "drone" not in cars and "state" in drones
    assert load_checkpoint(tmp_path)["shared"]["policy"]["members.0.normalizer.count"] == row["car/num_valid"]


def test_without_a_state_each_critic_sees_all_groups(tmp_path, monkeypatch):
    stateless = type("Stateless", (Rockfall,), {"state": None})
    cars, _ = buffers_of(tiny(tmp_path, MAPPOConfig, env=stateless, frames=64), monkeypatch)
    assert ("drone", "observation") in cars.keys(True) and "state" not in cars


def with_generator(make):
    class Own(Echo):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.np_random = make(seed)
            return self.observe(), {}

    return {"env": Own}


@pytest.mark.parametrize(
    "options",
    [
        {"env": VAULT, "memory": "gru", "env_kwargs": {"delay": 4}, "slice_length": 2, "trace": True},
        {"env": ROCKFALL, "config_class": MAPPOConfig, "memory": "lstm", "normalize_values": True},
        {"env": "CartPole-v1"},
        with_generator(np.random.RandomState),
        with_generator(lambda seed: np.random.Generator(np.random.Philox(seed))),
        with_generator(lambda seed: np.random.Generator(np.random.MT19937(seed))),
        with_generator(random.Random),
    ],
    ids=["all at once", "PettingZoo", "CartPole", "RandomState", "Philox", "MT19937", "random"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, capsys, options):
    config = tiny(tmp_path / "broken", checkpoint_seconds=0, **options)
    train(dataclasses.replace(config, out=tmp_path / "whole"))
    crash_in(1, config, monkeypatch)
    train(config, resume=True)
    assert rows(config.out) == rows(tmp_path / "whole") and not capsys.readouterr().err


def test_episodes_that_do_not_repeat_restart_without_a_forbidden_action(tmp_path, monkeypatch, capsys):
    chance, allowed = np.random.default_rng(0), []

    class Unseeded(Masked):
        np_random = property(lambda self: np.random.default_rng(chance.integers(2**31)))

        def step(self, action):
            allowed.append(self.mask[action + 1])
            return super().step(action)

    config = tiny(tmp_path, env=lambda: Unseeded("info"), checkpoint_seconds=0)
    crash_in(2, config, monkeypatch)
    train(config, resume=True)
    assert all(allowed) and len(rows(tmp_path)) == 3 and "in flight restart" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("Raises", r"environment's step 40 raised OSError: no robot \(helpers.py, line"),
        ("Nan", r'environment\'s step 40 \(copy 0\) gave nan as "reward"'),
        ("Blind", r'environment\'s step 41 \(copy 0\) gave inf as "observation"'),
    ],
)
def test_a_failing_environment_is_named_and_the_last_whole_iteration_saved(tmp_path, fault, message):
    with pytest.raises(RunError, match=message):
        train(tiny(tmp_path, env=faulty(fault)))
    saved = load_checkpoint(tmp_path)
    assert saved["iteration"] == len(rows(tmp_path)) == 2
    assert all(tensor.isfinite().all() for tensor in saved["shared"]["policy"].values())


def test_a_run_starts_from_anothers_weights_but_resumes_from_its_own(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    before = train(tiny(first))
    config = tiny(second, init_from=first, lr=1e-9, frames=64)
    assert train(config)["eval_return_before"] == before["eval_return"]
    saved = [load_checkpoint(folder)["shared"] for folder in (first, second)]
    torch.testing.assert_close(saved[0]["loss"], saved[1]["loss"])
    assert saved[1]["policy"]["version"] == 1 and saved[1]["policy"]["normalizer.count"] == 256

    for options, message in [({"hidden": (4,)}, "does not fit this run"), ({"tanh": True}, "with --no-tanh")]:
        with pytest.raises(RunError, match=message):
            train(tiny(tmp_path / "other", init_from=first, **options))
    train(tiny(tmp_path / "other", init_from=first, normalize_values=True, frames=64))
    assert "only the policy is taken" in capsys.readouterr().err
    shutil.rmtree(first)
    assert train(dataclasses.replace(config, frames=128), resume=True)["frames"] == 128


@pytest.mark.parametrize(("stop_kl", "epochs"), [(1e-9, 1), (1e3, 3)])
def test_the_epochs_end_past_the_kl(tmp_path, stop_kl, epochs):
    train(tiny(tmp_path, stop_kl=stop_kl, epochs=3, frames=64))
    assert load_checkpoint(tmp_path)["shared"]["optimizer"]["state"][0]["step"] == 2 * epochs


def test_normalised_values_keep_the_critics_loss_small_under_large_rewards(tmp_path):
    def make():
        return gymnasium.wrappers.TransformReward(Echo(), lambda reward: 1000 * reward)

    train(tiny(tmp_path, env=make, normalize_values=True, normalize_rewards=False))
    assert all(row["loss_critic"] < 5 for row in rows(tmp_path))
    assert load_checkpoint(tmp_path)["shared"]["loss"]["terms.critic.value_norm.mean"] > 1000


def test_episodes_that_pay_other_rewards_when_played_again_restart(tmp_path, monkeypatch, capsys):
    config = tiny(tmp_path, env=lambda: Curriculum(Echo()), checkpoint_seconds=0)
    crash_in(1, config, monkeypatch)
    train(config, resume=True)
    assert "in flight restart" in capsys.readouterr().err


def test_a_group_that_never_acts_is_left_out_of_the_metrics_and_the_audit(tmp_path, capsys):
    class Waiting(Scripted):
        possible_agents = ("a", "b", "c", "reserve_0")

    train(tiny(tmp_path, MAPPOConfig, env=Waiting, frames=64, kl_target=0.01))
    (row,) = rows(tmp_path)
    assert row["ESS"] == pytest.approx(row["a/ESS"]) and row["ESS"] > 0.9 and row["reserve/ESS"] is None
    loss = load_checkpoint(tmp_path)["shared"]["reserve/loss"]
    assert [value.item() for name, value in loss.items() if name.endswith("coef")] == pytest.approx([0.2])
    assert row["reserve/num_valid"] == 0 and "audit" not in capsys.readouterr().err


def test_a_teams_means_are_weighted_by_the_valid_steps():
    names, values = (
        ("num_valid", "ess", "min_x"),
        {"a": (1, 0.2, 2.0), "b": (3, 1.0, 3.0), "c": (0, 0.0, 0.0)},
    )
    found = team_metrics({g: dict(zip(names, map(torch.tensor, x), strict=True)) for g, x in values.items()})
    assert [found[name].item() for name in names] == pytest.approx([4, 0.8, 2])


def test_a_run_starts_only_from_one_whose_spaces_mean_the_same(tmp_path):
    def task(high=1, start=0, first=0):
        actions = spaces.Dict(push=spaces.Box(-1, high, (1,)), gear=spaces.Discrete(2, start=start))
        return Echo(spaces.Discrete(3, start=first), actions)

    train(tiny(tmp_path / "a", env=task, frames=64))
    for changed, name in [("high", "action.push"), ("start", "action.gear"), ("first", "observation")]:
        with pytest.raises(RunError, match=f'same spaces, but "{name}" is'):
            train(tiny(tmp_path / "b", env=task, env_kwargs={changed: 5}, init_from=tmp_path / "a"))


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d(3), torch.nn.Dropout()])
def test_a_layer_that_would_change_the_ratio_is_refused_with_advice_for_the_command(tmp_path, layer):
    with pytest.raises(RunError, match=rf"{type(layer).__name__} .* LayerNorm.* train\(\)"):
        train(tiny(tmp_path, env=Echo, network=lambda _: layer, minibatch_size=1))


def test_a_frozen_batch_norm_trains(tmp_path):
    class Frozen(torch.nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    train(tiny(tmp_path, env=Echo, network=lambda _: Frozen(3), frames=64, minibatch_size=63, lr=1e-12))
    assert abs(rows(tmp_path)[0]["kl_approx"]) < 1e-6
