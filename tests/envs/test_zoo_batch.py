import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from torchrl.envs import check_env_specs

from objectives_envs import make_env
from tests.envs.tasks import Rockfall

# Who is there before each step. After step 1 "a" dies, after step 2 "b" is cut off and "c" joins.
LIVING = [["a", "b"], ["b"], ["c"], []]


class Scripted(ParallelEnv):
    possible_agents = ("a", "b", "c")

    def __init__(self, flags=True):
        self.flags = flags

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, LIVING[0]
        return dict.fromkeys(self.agents, np.float32([1])), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        shown, self.agents = [*self.agents, *LIVING[self.time]], LIVING[self.time]
        ended = {a: self.flags and a not in self.agents and a != "b" for a in shown}
        cut = {a: a not in self.agents and a == "b" for a in shown}
        return dict.fromkeys(shown, np.float32([self.time + 1])), dict.fromkeys(actions, 3.0), ended, cut, {}


@pytest.mark.parametrize("flags", [True, False], ids=["flagged", "vanishing"])
def test_agents_that_die_or_join_have_their_own_mask_and_ends(flags):
    steps = make_env(Scripted, kwargs={"flags": flags}).rollout(4, break_when_any_done=False)[0]
    now, later = steps["agents"], steps["next", "agents"]
    assert now["mask"].tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]]
    assert now["observation"][..., 0].tolist() == [[1, 1, 0], [0, 2, 0], [0, 0, 3], [1, 1, 0]]
    assert later["observation"][:3, :, 0].tolist() == [[2, 2, 0], [0, 3, 3], [0, 0, 4]]
    assert later["terminated"][:3, :, 0].tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert later["truncated"][:3, :, 0].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert steps["next", "done"].flatten().tolist() == [0, 0, 1, 0] and not now["done"].any()
    assert steps["next", "episode_return"].flatten().tolist() == [2, 3, 4, 2] and "state" not in steps


def test_unlike_agents_form_groups_with_their_masks_and_share_the_state():
    parallel_api_test(Rockfall(), num_cycles=30)
    env = make_env(Rockfall, num_envs=2, seed=0)
    check_env_specs(env, break_when_any_done=False)
    state = env.reset()
    assert state["car", "action_mask"].shape == (2, 3, 3) and "action_mask" not in state["drone"]
    assert torch.equal(state["state"][:, :2], state["car", "observation"][:, :2, 0])


def test_what_is_no_environment_is_named():
    one = Scripted()
    for make, message in [
        (lambda: None, "not a NoneType"),
        (lambda: one, "the same environment twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_env(make, num_envs=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": lambda self: {"time": self.time}}, "Describe it in a Dict state_space"),
        ({"step": lambda *given: Scripted.step(*given)[:4]}, "but returns 4 values"),
        ({"step": lambda *_: ({}, {"a": [1, 2]}, {}, {}, {})}, "A reward must be one number"),
        ({"action_masks": np.ones((3, 2))}, "a dictionary by agent"),
    ],
)
def test_a_result_of_another_form_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        make_env(type("Odd", (Scripted,), changes)).rollout(1)


def test_action_masks_may_be_an_attribute():
    env = make_env(type("Masked", (Scripted,), {"action_masks": {"b": [0, 1]}}))
    assert env.reset()["agents", "action_mask"][0, :2].tolist() == [[1, 1], [0, 1]]
