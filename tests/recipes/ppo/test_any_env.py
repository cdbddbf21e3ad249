"""The command on TorchRL's, vector and turn-based environments, and with a privileged critic."""

import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import AECEnv
from torchrl import envs
from torchrl.modules import get_primers_from_module

from objectives import GAE, Agents
from objectives.networks import make_actor, make_critic
from objectives.recipes.ppo import MAPPOConfig, episode_returns, evaluate, load_policy, train
from objectives.recipes.run import RunError, load_checkpoint
from objectives_envs import make_env
from tests.envs.tasks import Echo
from tests.envs.test_vector import wrapped
from tests.recipes.ppo.helpers import rows, tiny


def pendulum(device="cpu"):
    return envs.PendulumEnv(device=device).append_transform(envs.StepCounter(5))


def same_step():
    return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2, autoreset_mode="SameStep")


RUNS = {
    "not batch-locked": {"env": pendulum},
    "float64": {"env": lambda: envs.GymEnv("Hopper-v5", max_episode_steps=5), "num_envs": 2},
    "an observed choice": {"env": lambda: envs.GymEnv("FrozenLake-v1", categorical_action_encoding=True)},
    "batched, with memory": {"env": lambda num_envs: envs.SerialEnv(num_envs, pendulum), "memory": "gru"},
    "wrapped vector of its own size": {"env": lambda: envs.GymWrapper(same_step())},
    "agents": {
        "config_class": MAPPOConfig,
        "env": lambda num_envs: envs.VmasEnv("balance", num_envs=num_envs, max_steps=5),
    },
    "vector of its own size": {"env": same_step},
    "fillers, with memory": {"env": wrapped, "memory": "lstm"},
}


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_and_a_resume_says_that_episodes_restart(tmp_path, capsys, name):
    config = tiny(tmp_path, frames=32, frames_per_batch=32, epochs=1, eval_episodes=3, **RUNS[name])
    train(config)
    summary = train(dataclasses.replace(config, frames=64), resume=True)
    assert "episodes in flight restart" in capsys.readouterr().err
    assert evaluate(config)["eval_return"] == summary["eval_return"] and len(rows(tmp_path)) == 2
    assert all((row["num_valid"] < 32) == ("fillers" in name) for row in rows(tmp_path))
    assert load_policy(tmp_path, env=config.env).export()


def test_a_torchrl_environment_is_stepped_as_it_steps_itself():
    env = make_env(pendulum, num_envs=3, seed=0)
    torque = torch.tensor([[-9.0], [0.5], [1.0]])
    rollout = env.rollout(
        8, lambda state: state.set("action", torque), break_when_any_done=False, trust_policy=True
    )
    angle, speed, after = rollout["th"], rollout["thdot"], rollout["next"]
    clipped = torque.clamp(-2, 2)
    torch.testing.assert_close(after["thdot"], speed + 0.05 * (15 * angle.sin() + 3 * clipped))
    torch.testing.assert_close(after["reward"][..., 0], -(angle**2 + 0.1 * speed**2 + 0.001 * clipped**2))
    assert after["truncated"][:, 4].all() and after["done"].sum() == 3 and not after["terminated"].any()
    assert (angle[:, 5] != after["th"][:, 4]).all() and rollout["episode_return"][:, 5].eq(0).all()


@pytest.mark.parametrize("make", [envs.PendulumEnv, lambda: envs.GymEnv("Hopper-v5")])
def test_networks_and_returns_come_from_any_torchrl_environments_specs(make):
    env = make()
    actor, critic = make_actor(env), make_critic(env)
    env.set_seed(0)
    with envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC), torch.no_grad():
        rollout = GAE(critic, gamma=0.9, lmbda=0.9)(env.rollout(6, actor))
    env.set_seed(0)
    torch.testing.assert_close(
        episode_returns(env, actor, max_steps=6), rollout["next", "reward"].sum().float()
    )


def estimated():
    env = envs.GymEnv("Pendulum-v1").append_transform(envs.ObservationNorm(in_keys=["observation"]))
    env.transform.init_stats(5)
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pendulum().append_transform(envs.VecNormV2(["th"])), "VecNormV2 changes observations"),
        (estimated, "ObservationNorm changes observations"),
        (lambda: envs.GymWrapper(SyncVectorEnv([Echo] * 2)), "NEXT_STEP"),
        (lambda: gymnasium.wrappers.vector.NormalizeReward(wrapped(4)), "NormalizeReward changes rewards"),
        (lambda: SyncVectorEnv([lambda: gymnasium.wrappers.NormalizeObservation(Echo())]), "NormalizeObs"),
        (lambda: wrapped(3), "multiple of 3"),
    ],
)
def test_what_would_give_wrong_numbers_is_refused(tmp_path, make, message):
    with pytest.raises(RunError, match=message):
        train(tiny(tmp_path, env=make))


def two_views():
    return Echo(spaces.Dict(policy=spaces.Box(-1, 1, (2,)), critic=spaces.Box(99, 101, (3,))))


@pytest.mark.parametrize("options", [{}, {"memory": "gru", "critic_inputs": ("critic",)}, {"network": "mlp"}])
def test_the_policy_needs_only_its_own_inputs_and_the_critic_sees_more(tmp_path, options):
    train(tiny(tmp_path, env=two_views, actor_inputs=("policy",), frames=64, **options))
    policy, seen = load_policy(tmp_path), np.float32([0.3, -0.2])
    action = policy.act({"policy": seen})
    inputs = {"observation.policy": torch.tensor(seen).expand(2, 2)}
    inputs |= {"recurrent_state": torch.zeros(2, 8)} if "memory" in options else {}
    assert policy.export().module()(inputs)["action"].tolist() == [action] * 2
    saved = load_checkpoint(tmp_path)
    torch.testing.assert_close(
        saved["per_rank"][0]["normalize"]["privileged.mean"], torch.full([3], 100.0), atol=0.3, rtol=0
    )


def test_each_network_depends_on_its_inputs_alone():
    env = make_env(two_views, num_envs=2, flatten=False)
    actor, state = make_actor(env, inputs=["policy"]), env.reset()
    state["observation", "critic"] -= 100
    for module, key, names in [
        (actor, "logits", {"policy"}),
        (make_critic(env, actor=actor), "state_value", {"policy", "critic"}),
        (make_critic(env, actor=actor, inputs=["critic"]), "state_value", {"critic"}),
    ]:
        for name in ("policy", "critic"):
            other = state.clone()
            other["observation", name] += 1
            assert torch.equal(module(other)[key], module(state.clone())[key]) == (name not in names)


def test_a_policy_of_a_torchrl_environment_runs_on_it_and_acts_on_its_own_inputs(tmp_path):
    train(tiny(tmp_path, env=pendulum, actor_inputs=("th",), frames=64))
    policy = load_policy(tmp_path)
    first = pendulum().rollout(2, policy)[0]
    torch.testing.assert_close(policy.act({"th": first["th"]}), first["action"])


class Unclipped(envs.PendulumEnv):
    """It pays its action, whatever the bounds of ±2 say."""

    @staticmethod
    def _step(tensordict):
        return envs.PendulumEnv._step(tensordict).set(
            "reward", tensordict["action"].reshape(*tensordict.shape, 1)
        )


def test_on_the_environment_itself_a_policy_keeps_to_the_bounds_as_it_did_in_training(tmp_path):
    def make():
        return Unclipped().append_transform(envs.StepCounter(5))

    train(tiny(tmp_path, env=make, frames=64))
    policy = load_policy(tmp_path, env=make)
    torch.nn.init.constant_(policy.network.heads[0].layer.bias, 9.0)
    assert episode_returns(make(), policy) == 5 * 2


def test_a_memory_that_the_environment_would_drop_is_refused(tmp_path):
    train(tiny(tmp_path, env=pendulum, frames=64, memory="gru"))
    policy = load_policy(tmp_path, env=pendulum)
    with pytest.raises(KeyError, match="InitTracker"):
        episode_returns(pendulum(), policy)
    env = pendulum().append_transform(envs.InitTracker()).append_transform(get_primers_from_module(policy))
    for episode in env.rollout(10, policy, break_when_any_done=False).split(5):
        policy.reset()
        acted = torch.stack([policy.act(step) for step in episode])
        torch.testing.assert_close(episode["action"], acted)


class Lottery(Echo):
    """Episodes of one step. Of four copies the first always wins, and only a win says so."""

    def __init__(self, wins):
        super().__init__()
        self.wins = wins

    def step(self, action):
        return super().step(action)[0], 0.0, True, False, {"is_success": True} if self.wins else {}


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.wrappers.vector.DictInfoToList])
def test_an_episode_that_does_not_mention_success_has_none(tmp_path, wrap):
    copies = [lambda row=row: Lottery(row == 0) for row in range(4)]
    summary = train(
        tiny(tmp_path, env=lambda: wrap(SyncVectorEnv(copies, autoreset_mode="SameStep")), frames=64)
    )
    assert summary["eval_success"] == rows(tmp_path)[0]["is_success"] == 0.25


def test_an_unknown_input_lists_the_known(tmp_path):
    with pytest.raises(RunError, match=r"--critic-inputs.*'policy', 'critic'.*'critc'"):
        train(tiny(tmp_path, env=two_views, critic_inputs=("critc",)))


class Nim(AECEnv):
    """Take one or two of five sticks. Whoever takes the last one wins."""

    possible_agents = ("player_0", "player_1")

    def observation_space(self, agent):
        return spaces.Dict(sticks=spaces.Discrete(6), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return {"sticks": self.sticks, "action_mask": np.int8([1, self.sticks > 1])}

    def reset(self, seed=None, options=None):
        self.agents, self.sticks, self.agent_selection = list(self.possible_agents), 5, "player_0"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        assert action <= self.sticks
        self.sticks, self.agent_selection = self.sticks - action, self.agents[1 - self.agents.index(mover)]
        if not self.sticks:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)


def test_each_move_of_a_game_gets_its_own_players_result():
    def take_one(state):
        return state.set(("agents", "action"), torch.zeros(1, 2, dtype=torch.long))

    game = make_env(Nim, flatten=False).rollout(10, take_one, break_when_any_done=False, trust_policy=True)
    for key in (("agents", "state_value"), ("next", "agents", "state_value")):
        game[key] = torch.zeros(1, 10, 2, 1)
    advantage = GAE(None, gamma=0.5, lmbda=1.0, layout=Agents())(game)["agents", "advantage"]
    assert advantage[game["agents", "mask"]].flatten().tolist() == [0.25, -0.5, 0.5, -1, 1] * 2


class Rally(Nim):
    """Five moves. Each pays its player 1 and the other 10, and the last is cut off."""

    def step(self, action):
        if self.truncations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.sticks, self.agent_selection = self.sticks - 1, self.agents[1 - self.agents.index(mover)]
        self.rewards = {mover: 1, self.agent_selection: 10}
        self.truncations = dict.fromkeys(self.agents, not self.sticks)


def test_a_game_that_is_cut_off_shows_each_player_its_last_state():
    game = make_env(Rally, flatten=False).rollout(5)
    assert game["next", "agents", "observation", "sticks"][0, -1].argmax(-1).tolist() == [0, 0]


def test_a_move_whose_pay_comes_after_the_rollout_is_not_trained_on(tmp_path, monkeypatch):
    batches, plain = [], GAE.forward
    monkeypatch.setattr(
        GAE, "forward", lambda self, batch: batches.append(plain(self, batch).clone()) or batch
    )
    options = {"gamma": 1.0, "gae_lambda": 1.0, "normalize_rewards": False, "eval_episodes": 0}
    train(tiny(tmp_path, env=Rally, num_envs=1, frames=4, frames_per_batch=4, minibatch_size=4, **options))
    moves, after = batches[0]["agents"][0], batches[0]["next", "agents", "state_value"][0, -1]
    assert moves["mask"].tolist() == [[True, False], [False, True], [True, False], [False, False]]
    # Each player's sum stops at its last move's state: the first one's lies ahead, the second's behind.
    expected = torch.stack([22 + after[0], 11 + after[1], 11 + after[0]])
    torch.testing.assert_close(moves["value_target"][moves["mask"]], expected)


class Throws(Rally):
    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({"env": Nim}, 0.15),
        ({"env": Nim, "config_class": MAPPOConfig}, 0.15),
        ({"env": Nim, "entropy_coef": 0.0}, 0.0),
        ({"env": Throws}, 0.002),
        ({"env": Throws, "config_class": MAPPOConfig}, 0.0),
        ({"env": "CartPole-v1"}, 0.002),
    ],
)
def test_only_a_turn_based_game_of_choices_gets_a_large_entropy_bonus(tmp_path, options, weight):
    train(tiny(tmp_path, frames=64, eval_episodes=0, **options))
    (row,) = rows(tmp_path)
    assert row.get("loss_entropy", 0) == pytest.approx(-weight * row.get("entropy", 1), rel=0.05)


def test_self_play_finds_the_winning_moves_and_resumes_exactly(tmp_path):
    config = tiny(tmp_path / "whole", env=Nim, frames=768, lr=0.01, anneal_lr=False)
    train(config)
    policy = load_policy(config.out)
    assert [policy.act({"sticks": n, "action_mask": np.int8([1, 1])}) for n in (2, 5)] == [2, 2]
    assert policy.act({"player_1": {"sticks": 1, "action_mask": np.int8([1, 0])}}) == {"player_1": 1}
    train(cut := dataclasses.replace(config, out=tmp_path / "cut", frames=64))
    train(dataclasses.replace(cut, frames=192), resume=True)
    assert rows(cut.out) == rows(config.out)[:3]
    with pytest.raises(RunError, match="turn-based"):
        train(tiny(tmp_path / "memory", env=Nim, memory="gru"))


@pytest.mark.parametrize("more", [{}, {"multidiscrete_actions": True}])
def test_vmas_trains_with_discrete_actions(tmp_path, more):
    kwargs = {"continuous_actions": False, "max_steps": 3} | more
    train(tiny(tmp_path, MAPPOConfig, env_kwargs=kwargs, frames=16, frames_per_batch=16))
    assert load_policy(tmp_path).act(torch.zeros(3, 16)).dtype is torch.long
