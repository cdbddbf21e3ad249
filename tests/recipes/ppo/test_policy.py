"""A trained policy outside of the training."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from objectives.recipes.ppo import MAPPOConfig, episode_returns, load_policy, train
from objectives_envs import GymBatch, make_env
from tests.envs.tasks import ROCKFALL, VAULT, Echo, Masked, Rockfall, Vault
from tests.envs.test_gym_batch import ACTION_SPACES
from tests.networks.test_networks import shaken
from tests.recipes.ppo.helpers import tiny

OBSERVED = spaces.Dict(image=spaces.Box(0, 255, (4, 4, 1), np.uint8), gear=spaces.Discrete(3, start=1))


def trained(folder, env, **options):
    train(tiny(folder, env=env, frames=64, epochs=1, **options))
    return shaken(load_policy(folder, env=env if callable(env) else None), 1.0)


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("vault"), VAULT, memory="lstm")


@pytest.mark.parametrize("name", ["discrete", "box", "multi-discrete", "nested dict"])
def test_act_takes_and_gives_the_environments_own(tmp_path, name):
    space = ACTION_SPACES[name]
    policy, copy = trained(tmp_path, lambda: Echo(OBSERVED, space)), Echo(OBSERVED, space)
    env = GymBatch(lambda: copy, flatten=False)
    for _ in range(5):
        env.step(policy(env.reset()))
        action = policy.act(copy.shown[-2])
        assert space.contains(action) and repr(action) == repr(copy.taken[-1])


def test_act_on_the_built_in_environments_takes_and_gives_tensors(tmp_path):
    policy, state = trained(tmp_path, "golf"), make_env("golf").reset()
    assert (policy.act(state["observation"][0].numpy()) == policy(state)["action"][0]).all()


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_act_obeys_the_mask_and_asks_for_it(tmp_path, source):
    policy, env = trained(tmp_path, lambda: Masked(source)), Masked(source)
    for seed in range(8):
        observation, info = env.reset(seed=seed)
        mask = env.action_masks() if source == "method" else None
        assert policy.act(observation, info, action_mask=mask, explore=True) == env.mask.argmax() - 1
    if source != "observation":
        with pytest.raises(ValueError, match="Pass it too"):
            policy.act(observation)


@pytest.mark.parametrize("stops", [True, False], ids=["rollout to the end", "collection"])
def test_act_remembers_as_the_environments_do_until_it_is_reset(vault, stops):
    shown = []

    class Watched(Vault):
        def observe(self):
            shown.append(super().observe())
            return shown[-1]

    env = make_env(Watched, seed=0, flatten=False)
    shown.clear()
    with torch.no_grad():
        steps = env.rollout(8, vault, break_when_any_done=stops)[0]
    for step, (observation, info) in zip(steps, shown[:4] + shown[5:], strict=False):
        if observation["time"] == 0:
            vault.reset()
        assert vault.act(observation, info)["dial"] == pytest.approx(step["action", "dial"].clamp(0, 100))
        assert step["recurrent_state"].any() == (observation["time"] > 0)


def test_a_team_acts_for_whoever_is_there(tmp_path):
    policy = trained(tmp_path, ROCKFALL, config_class=MAPPOConfig, memory="gru")
    env, total = Rockfall(), 0
    observations, infos = env.reset(seed=int(np.random.default_rng(3).integers(2**31)))
    while env.agents:
        actions = policy.act({agent: observations[agent] for agent in env.agents}, infos)
        assert sorted(actions) == sorted(env.agents)
        assert all(env.action_space(agent).contains(action) for agent, action in actions.items())
        observations, rewards, _, _, infos = env.step(actions)
        total += sum(rewards.values()) / 4
    assert total == episode_returns(make_env(Rockfall, seed=3), policy)


def test_an_exported_policy_equals_it_for_any_batch_and_holds_only_torch(vault):
    file = io.BytesIO()
    torch.export.save(vault.export(), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert all(
        node.target.__module__.startswith(("torch.", "_operator"))
        for node in program.graph.nodes
        if callable(node.target)
    )
    for size in (1, 5):
        with torch.no_grad():
            last = make_env(Vault, num_envs=size, seed=0, flatten=False).rollout(4, vault)[:, -1]
        names = ["action_mask.door", "observation.time", "observation.view", "recurrent_state"]
        found = program.module()({name: last[tuple(name.split("."))] for name in names})
        expected = TensorDict(action=last["action"], recurrent_state=last["next", "recurrent_state"])
        expected["action", "dial"].clamp_(0, 100)
        torch.testing.assert_close(found, expected.flatten_keys().to_dict(), atol=1e-3, rtol=1e-4)


def test_act_refuses_what_is_not_finite_or_would_be_broadcast(tmp_path):
    for env, size in [(Echo, 3), ("golf", make_env("golf").observation_spec["observation"].shape[-1])]:
        policy = trained(tmp_path / str(size), env)
        for observation, message in [(np.full(size, np.nan), "holds nan"), ([0.5], "has the shape")]:
            with pytest.raises(ValueError, match=f'"observation" {message}'):
                policy.act(observation)


def test_a_team_refuses_an_unknown_name_and_a_refusal_leaves_no_trace(tmp_path):
    policy = trained(tmp_path, ROCKFALL, config_class=MAPPOConfig, memory="gru")
    observations, infos = Rockfall().reset(seed=0)
    expected = [policy.act(observations, infos) for _ in range(2)]
    policy.reset()
    policy.act(observations, infos)
    for extra, message in [({"car0": np.zeros(2)}, "no agent 'car0'"), ({"car_2": [0, np.nan]}, "holds nan")]:
        with pytest.raises(ValueError, match=message):
            policy.act(observations | extra, infos | {"car_2": infos["car_0"]})
    assert repr(policy.act(observations, infos)) == repr(expected[1])


@pytest.mark.parametrize("where", ["observed", "actions"])
def test_parts_with_one_dotted_name_are_not_exported(tmp_path, where):
    space = spaces.Dict({"a.b": spaces.Discrete(2), "a": spaces.Dict(b=spaces.Discrete(3))})
    with pytest.raises(ValueError, match="would both be exported as"):
        trained(tmp_path, lambda: Echo(**{where: space})).export()


def test_an_exported_golfer_aims_where_the_trained_one_does(tmp_path):
    train(tiny(tmp_path, frames=64))
    policy, seen = load_policy(tmp_path), torch.zeros(2, 7)
    for head in policy.network.heads[1:]:
        head.layer.weight.data.zero_()
        head.layer.bias.data = torch.tensor([4.0, 1.0])[: head.layer.out_features]
    stroke = policy.export().module()({"observation": seen})
    assert stroke["action.aim"].numpy().tolist() == [[4, 1]] * 2
    assert stroke["action.power"].tolist() == [[1]] * 2
