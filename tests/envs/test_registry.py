import importlib.util

import pytest
import torch
from torchrl.envs import EnvBase, check_env_specs

from objectives_envs import VmasBatch, make_env

NAMES = ["golf", "CartPole-v1", "Blackjack-v1", "HalfCheetah-v5", "vmas:balance", "vmas:simple_adversary"]


@pytest.mark.parametrize("name", NAMES)
def test_the_specs_describe_the_data(name):
    check_env_specs(make_env(name, num_envs=3))


@pytest.mark.parametrize("name", ["golf", "CartPole-v1", "vmas:balance"])
def test_a_seed_fixes_the_episodes_and_the_copies_differ(name):
    first, again, other = (make_env(name, num_envs=2, seed=seed).reset() for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()


@pytest.mark.parametrize("name", ["CartPole-v1", "vmas:balance"])
def test_the_fast_step_equals_the_general_one(name):
    def play(step):
        env = VmasBatch("balance", 3, max_steps=7) if "vmas" in name else make_env(name, num_envs=3)
        env.set_seed(0)
        torch.manual_seed(0)
        state, steps = env.reset(), []
        for _ in range(30):
            done, state = step(env, env.rand_action(state))
            steps.append(done)
        return env, torch.stack(steps)

    env, general = play(EnvBase.step_and_maybe_reset)
    assert general["next", "done"].any()
    assert (play(type(env).step_and_maybe_reset)[1] == general).all()


def test_the_step_limit_of_a_scenario_is_a_truncation():
    steps = VmasBatch("navigation", 2, max_steps=4).rollout(9)["next"]
    assert steps.shape[1] == 4 and steps["truncated"][:, -1].all() and not steps["terminated"].any()
    torch.testing.assert_close(steps["episode_return"][:, -1], steps["agents", "reward"].mean(2).sum(1))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPol-v1", "Did you mean: `CartPole`"),
        ("", "Unknown environment"),
        ("vmas:nope", "It has: .*balance"),
    ],
)
def test_an_unknown_name_gets_suggestions(name, message):
    with pytest.raises(ValueError, match=message):
        make_env(name)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("vmas:balance", "vmas", "marl"), ("Hopper-v5", "mujoco", "mujoco")]
)
def test_a_missing_extra_is_named(name, module, extra, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda wanted: None if wanted == module else find(wanted)
    )
    with pytest.raises(ModuleNotFoundError, match=rf"\[{extra}\]"):
        make_env(name)
