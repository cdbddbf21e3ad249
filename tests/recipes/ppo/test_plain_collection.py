"""Collecting without TensorDicts gives what TorchRL's collector does."""

import pytest
import torch

from objectives.recipes.ppo import collection, train
from objectives_envs import make_env
from tests.envs.test_gym_batch import ACTION_SPACES, Counter
from tests.recipes.ppo.helpers import tiny


def odd_actions():
    return Counter(ACTION_SPACES["multi-discrete"])


def collected(folder, monkeypatch, **options):
    rollouts, take = [], collection.LocalCollection.__next__

    def keep(self):
        rollouts.append(take(self))
        return rollouts[-1].clone()

    with monkeypatch.context() as patch:
        patch.setattr(collection.LocalCollection, "__next__", keep)
        train(tiny(folder, lr=0.02, network="mlp", **options))
    return rollouts


@pytest.mark.parametrize(
    "options",
    [
        {"env": "CartPole-v1"},
        {"env": "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 7}'},
        {"env": "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 16}', "tanh": True},
        {"env": odd_actions, "normalize_observations": False, "num_envs": 1},
    ],
    ids=["terminated", "truncated", "ending with the rollout", "uneven choices in one copy"],
)
def test_the_rollouts_are_the_collectors_bit_for_bit(tmp_path, monkeypatch, options):
    with monkeypatch.context() as patch:
        patch.setattr(collection, "Collector", None)
        plain = collected(tmp_path / "plain", monkeypatch, **options)
    monkeypatch.setattr(collection, "_is_plain", lambda *_: False)
    general = collected(tmp_path / "general", monkeypatch, **options)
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

    train(tiny(tmp_path, env="CartPole-v1", network=network, frames=64, eval_episodes=3))
    assert seen.count(4) == 64 / 4


def test_an_environment_with_nested_entries_refuses_plain_rollouts():
    with pytest.raises(ValueError, match="Use a Collector"):
        make_env("Blackjack-v1", flatten=False).collect(print, 4)
