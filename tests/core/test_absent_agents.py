"""Agents that die, as TorchRL's PettingZoo wrapper reports them."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper
from torchrl.modules import MaskedCategorical

import objectives as o
from tests.actors import WIDTH, linear, single
from tests.tools import same
from tests.versions import Collector

pytestmark = pytest.mark.filterwarnings("ignore")
LIVES = {"fly_0": 2, "fly_1": 6, "fly_2": 3}


class Mayflies(ParallelEnv):
    metadata = {"name": "mayflies"}  # noqa: RUF012
    possible_agents = list(LIVES)  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 9, (WIDTH,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(LIVES), 0
        return self.seen(), {agent: {} for agent in self.agents}

    def seen(self):
        return {agent: np.full(WIDTH, self.age / LIVES[agent], np.float32) for agent in self.agents}

    def step(self, actions):
        self.age += 1
        seen, dead = self.seen(), {agent: self.age == LIVES[agent] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not dead[agent]]
        return seen, dict.fromkeys(dead, 1.0), dead, dict.fromkeys(dead, False), {agent: {} for agent in dead}


def flies(done_on_any=False, collector=False):
    network = linear(("fly", "observation"), ("fly", "logits"), 2)
    actor = single(network, torch.distributions.Categorical, action=("fly", "action"))
    env = PettingZooWrapper(Mayflies(), use_mask=True, done_on_any=done_on_any, categorical_actions=True)
    if collector:
        batch = next(iter(Collector(env, actor, frames_per_batch=6, auto_register_policy_transforms=False)))
    else:
        batch = env.rollout(6, actor, break_when_any_done=False).detach()
    return actor, linear(("fly", "observation"), ("fly", "state_value"), 1), batch


@pytest.mark.parametrize("collector", [False, True])
@pytest.mark.parametrize(("done_on_any", "returns"), [(False, [6, 5, 4, 3, 2, 1]), (True, [2, 1] * 3)])
def test_a_survivors_return_runs_to_the_end_of_the_teams_episode(done_on_any, returns, collector):
    actor, _, batch = flies(done_on_any, collector)
    nothing = TensorDictModule(lambda seen: 0 * seen[..., 0, :1], [("fly", "observation")], ["state_value"])
    batch["fly", "state_value"] = batch["next", "fly", "state_value"] = torch.randn(
        6, 3, 1
    )  # another critic's
    o.GAE(nothing, gamma=1.0, lmbda=1.0, layout=o.Agents("fly"))(batch)
    assert batch["fly", "advantage"][:, 1, 0].tolist() == returns
    assert o.audit(o.mappo(actor, None, layout=o.Agents("fly")), batch).ok


def test_the_dead_are_absent_from_the_loss_and_the_advantages():
    (actor, critic, batch), layout = flies(), o.Agents("fly")
    o.GAE(critic, gamma=1.0, lmbda=1.0, layout=layout)(batch)
    steps_left = (torch.tensor(list(LIVES.values())) - torch.arange(6)[:, None]).clamp_min(0)
    same(batch["fly", "value_target"].squeeze(-1), steps_left.float(), 1e-5)
    before = batch["fly", "advantage"][:2, 0]
    o.Whiten(layout=layout)(batch)
    same(batch["fly", "advantage"][:2, 0], (before - before.mean()) / before.std(), 1e-4)
    loss = o.mappo(actor, critic, layout=layout)
    assert loss(batch.select(*loss.in_keys, strict=False))["num_valid"] == sum(LIVES.values())
    assert o.mappo(actor, critic, layout=o.Agents("fly", mask=None))(batch)["num_valid"] == 18


def test_an_action_mask_under_that_key_is_left_to_the_actor():
    _, _, batch = flies()
    batch["fly", "mask"] = torch.tensor([True, False, True]).expand(6, 3, 3)
    network = TensorDictModule(torch.nn.Linear(WIDTH, 3), [("fly", "observation")], [("fly", "logits")])
    actor = single(
        network, MaskedCategorical, {"logits": ("fly", "logits"), "mask": ("fly", "mask")}, ("fly", "action")
    )
    batch = actor(batch).detach().set(("fly", "advantage"), torch.ones(6, 3))
    assert o.mappo(actor, None, layout=o.Agents("fly"))(batch)["num_valid"] == 18
