"""Collecting without TensorDicts gives what TorchRL's collector does."""

import dataclasses
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.collectors import Collector

from objectives.recipes.ppo import collection, train
from objectives_envs import make_env
from tests.envs.tasks import Echo
from tests.envs.test_gym_batch import ACTION_SPACES, Counter
from tests.recipes.ppo.helpers import rows, tiny


def odd_actions():
    return Counter(ACTION_SPACES["multi-discrete"])


def collected(folder, monkeypatch, **options):
    rollouts, take = [], collection.LocalCollection.__next__

    def keep(self):
        rollouts.append(take(self))
        return rollouts[-1].clone()

    with monkeypatch.context() as patch:
        patch.setattr(collection.LocalCollection, "__next__", keep)
        train(tiny(folder, lr=0.02, **{"network": "mlp"} | options))
    return rollouts


@pytest.mark.parametrize(
    "options",
    [
        {"env": "CartPole-v1"},
        {"env": "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 7}'},
        {"env": "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 16}', "tanh": True},
        {"env": odd_actions, "normalize_observations": False, "num_envs": 1},
        {"env": lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs, "sync"), "bf16": True},
        {"env": lambda: Echo(gymnasium.spaces.Box(0, 255, (4, 4, 1), np.uint8)), "network": "auto"},
    ],
    ids=[
        "terminated",
        "truncated",
        "ending with the rollout",
        "uneven choices in one copy",
        "vector",
        "image",
    ],
)
def test_the_rollouts_are_the_collectors_bit_for_bit(tmp_path, monkeypatch, options):
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "trace")
        patch.setattr(Collector, "rollout", None)
        plain = collected(tmp_path / "plain", monkeypatch, trace=True, **options)
    general = collected(tmp_path / "general", monkeypatch, trace=False, **options)
    assert len(plain) == 3 and any(rollout["next", "done"].any() for rollout in plain)
    for found, expected in zip(plain, general, strict=True):
        assert (found.names, found.device) == (expected.names, expected.device)
        torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=0, atol=0)


def test_a_hook_on_the_network_sees_every_step(tmp_path):
    seen = []

    def network(spec):
        layer = torch.nn.Linear(4, 4)
        layer.register_forward_hook(lambda _, inputs, out: seen.append(len(out)))
        return layer

    with pytest.warns(UserWarning, match="trace runs the step eagerly"):
        train(tiny(tmp_path, env="CartPole-v1", network=network, frames=64, eval_episodes=3, trace=True))
    assert seen.count(4) == 64 / 4


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_resumed_run_repeats_the_unbroken_one(tmp_path, env):
    train(whole := tiny(tmp_path / "whole", env=env, anneal_lr=False, trace=True))
    train(cut := dataclasses.replace(whole, out=tmp_path / "cut", frames=64))
    train(dataclasses.replace(cut, frames=whole.frames), resume=True)
    assert rows(cut.out) == rows(whole.out)


def test_an_environment_with_nested_entries_refuses_plain_rollouts():
    with pytest.raises(ValueError, match="Use a Collector"):
        make_env("Blackjack-v1", flatten=False).collect(print, 4)
