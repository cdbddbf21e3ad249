"""A reported return is that of whole episodes, in the environment's own rewards."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from pettingzoo.utils import BaseParallelWrapper

from objectives.recipes.ppo import episode_returns, evaluate, evaluation, load_policy, train
from objectives.recipes.run import RunError
from objectives_envs import make_env
from tests.envs.tasks import Echo, Rockfall
from tests.recipes.ppo.helpers import tiny


class Centred(gymnasium.ObservationWrapper):
    total = seen = 0

    def observation(self, observation):
        self.total, self.seen = self.total + observation, self.seen + 1
        return observation - self.total / self.seen


class OverLargest(gymnasium.RewardWrapper):
    largest = 1e-8

    def reward(self, reward):
        self.largest = max(self.largest, abs(reward))
        return reward / self.largest


class TeamOverLargest(BaseParallelWrapper):
    largest = 1e-8

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        self.largest = max(self.largest, *map(abs, rewards.values()))
        return observations, {agent: reward / self.largest for agent, reward in rewards.items()}, *rest


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env, seed):
        super().__init__(env)
        self.noise = np.random.default_rng(seed)

    def observation(self, observation):
        return observation + self.noise.normal(size=3).astype(np.float32)


class Late(gymnasium.ObservationWrapper):
    """Shows the observation before, even across a reset."""

    before = np.zeros(3, np.float32)

    def observation(self, observation):
        shown, self.before = self.before, observation
        return shown


class Curriculum(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward * min(self.steps / 100, 1)


def frozen():
    env = wrappers.NormalizeObservation(Echo())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrappers.NormalizeObservation(Echo()), "NormalizeObservation changes observations"),
        (lambda: wrappers.TimeLimit(wrappers.NormalizeReward(Echo()), 9), "NormalizeReward changes rewards"),
        (lambda: wrappers.ClipReward(Centred(Echo()), 0, 1), "Centred changes observations"),
        (lambda: OverLargest(Echo()), "OverLargest changes rewards"),
        (lambda: TeamOverLargest(Rockfall()), "TeamOverLargest changes rewards"),
    ],
)
def test_a_wrapper_with_running_statistics_is_refused_before_training(tmp_path, make, message):
    with pytest.raises(RunError, match=f"{message}.*Remove"):
        train(tiny(tmp_path / "run", env=make))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "make",
    [
        frozen,
        lambda: Noisy(Echo(), 0),
        lambda: Noisy(Echo(), None),
        lambda: Late(Echo()),
        lambda: Curriculum(Echo()),
    ],
)
def test_other_wrappers_with_a_state_train(tmp_path, make):
    assert train(tiny(tmp_path, env=make, frames=64, epochs=1))["eval_return"] > 0


def test_a_stored_run_is_not_measured_under_fresh_statistics_but_gives_its_policy(tmp_path):
    train(tiny(tmp_path, env=lambda: Echo(), frames=64, epochs=1))
    with pytest.raises(RunError, match="NormalizeObservation"):
        load_policy(tmp_path, env=lambda: wrappers.NormalizeObservation(Echo()))
    scaled = tiny(tmp_path, env=lambda: wrappers.NormalizeReward(Echo()))
    with pytest.raises(RunError, match="NormalizeReward"):
        evaluate(scaled)
    assert load_policy(tmp_path, env=scaled.env).act(np.zeros(3)) in (0, 1)


class Long(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(1)

    def __init__(self, length=math.inf):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1), 1.0, False, self.time >= self.length, {}


def returns_in(make):
    action = torch.zeros(1, dtype=torch.long)
    return episode_returns(make_env(make), lambda state: state.set("action", action)).tolist()


def test_an_episode_of_over_10000_steps_counts_whole():
    assert returns_in(lambda: Long(10_500)) == [10_500]


def test_a_declared_limit_is_honoured_and_an_episode_that_never_ends_has_no_return(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(evaluation, "MOST_STEPS", 20)
    assert returns_in(lambda: wrappers.ClipReward(wrappers.TimeLimit(Long(), 35), 0, 1)) == [35]
    summary = train(tiny(tmp_path, env=Long, frames=64, epochs=1))
    assert math.isnan(summary["eval_return"]) and "TimeLimit" in capsys.readouterr().err
