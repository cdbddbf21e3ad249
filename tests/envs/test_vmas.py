"""VMAS has one random state for a whole process. Ours has one for each environment."""

import torch

from objectives._utils.devices import random_states
from objectives_envs import make_env


def balance(seed, device="cpu"):
    return make_env("vmas:balance", num_envs=3, seed=seed, device=device)


def start(env):
    return env.reset()["agents", "observation"].cpu()


def check_own_stream(device):
    undisturbed = balance(1, device)
    expected = [start(undisturbed) for _ in range(2)]
    env = balance(1, device)
    found = [start(env)]
    start(balance(0, device))  # as an evaluation does
    before = random_states([torch.device(device)])
    found.append(start(env))
    env.set_seed(1)
    after = random_states([torch.device(device)])
    torch.testing.assert_close([*found, start(env), after], [*expected, expected[0], before], rtol=0, atol=0)
    assert not torch.equal(*expected)


def test_another_environment_leaves_the_stream_alone():
    check_own_stream("cpu")


def test_unseeded_environments_differ():
    assert not torch.equal(start(balance(None)), start(balance(None)))


def test_a_resumed_environment_does_not_repeat_its_first_episodes():
    env, resumed = balance(1), balance(1)
    first = env.rollout(2)["agents", "observation"][:, 0]
    resumed.restore_episodes(env.save_episodes())
    assert not torch.equal(start(resumed), first)
