"""Vector environments give what single copies give."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torchrl.envs import ExplorationType, set_exploration_type

from objectives import GAE, ppo
from objectives.networks import make_actor, make_critic
from objectives_envs import make_env
from tests.envs.tasks import Echo, Masked
from tests.envs.test_gym_batch import ACTION_SPACES, Counter

PARTS = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (3, 3))]))
MIXED = spaces.Dict(move=spaces.Box(-0.5, 0.5, (2,)), pick=spaces.Discrete(3, start=1))
TASKS = {
    "both ends": lambda: gymnasium.make("CartPole-v1", max_episode_steps=14),
    "ending together": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=6),
    "nested": lambda: Echo(PARTS, MIXED),
} | {
    f"mask in {source}": lambda source=source: Masked(source) for source in ("info", "method", "observation")
}


def collect(make, steps=30, **options):
    env = make_env(make, num_envs=3, seed=4, flatten=False, **options)
    torch.manual_seed(0)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        rollout = env.rollout(steps, make_actor(env), break_when_any_done=False)
    env.close()
    return rollout


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("task", TASKS)
def test_each_autoreset_mode_gives_the_rollouts_of_single_copies(task, mode):
    expected = collect(TASKS[task])
    found = collect(lambda num_envs: SyncVectorEnv([TASKS[task]] * num_envs, autoreset_mode=mode))
    assert expected["next", "done"].any()
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)
def test_a_vector_environment_is_given_actions_of_its_batched_space(space):
    given = []

    class Watching(VectorWrapper):
        def step(self, actions):
            given.append(self.action_space.contains(actions))
            return super().step(actions)

    collect(lambda num_envs: Watching(SyncVectorEnv([lambda: Counter(space)] * num_envs)), steps=8)
    assert given == [True] * 8


def test_copies_in_processes_give_them_too():
    make = TASKS["both ends"]
    assert (
        collect(lambda num_envs: AsyncVectorEnv([make] * num_envs, context="fork")) == collect(make)
    ).all()


def test_cartpole_by_its_id_is_stepped_as_a_vector_and_gives_the_same_bits(monkeypatch):
    def balance(state):
        return state.set("action", (state["observation"] @ torch.tensor([0.1, 0.5, 3, 1]) > 0).long())

    def play(name):
        return make_env(name, num_envs=2, seed=1).rollout(
            510, balance, break_when_any_done=False, trust_policy=True
        )

    expected = collect(TASKS["both ends"]), play(lambda: gymnasium.make("CartPole-v1"))
    monkeypatch.setattr(type(gymnasium.make("CartPole-v1").unwrapped), "step", None)
    assert (collect("CartPole-v1", kwargs={"max_episode_steps": 14}) == expected[0]).all()
    assert (play("CartPole-v1") == expected[1]).all() and expected[1]["next", "truncated"][:, 499].all()


def wrapped(num_envs):
    """A wrapper hides that single copies can be reset, as a simulator's own vector class does."""
    return VectorWrapper(SyncVectorEnv([Echo] * num_envs))


def test_a_filler_step_is_masked_and_the_others_are_those_of_single_copies():
    found, expected = collect(wrapped), collect(Echo)
    assert not found["mask"].all()
    keys = ["observation", "episode_return", *(("next", k) for k in ("observation", "reward", "terminated"))]
    for own, single in zip(found, expected, strict=True):
        real = own[own["mask"]].select(*keys)
        assert (real == single[: len(real)].select(*keys)).all()


def test_a_filler_step_is_never_trained_on():
    env, rollout = make_env(wrapped, num_envs=3), collect(wrapped)
    actor, critic = make_actor(env), make_critic(env)
    spoilt = rollout.clone()
    spoilt["next", "reward"][~rollout["mask"]] = 1e6
    plain, other = (ppo(actor, critic)(GAE(critic, gamma=0.9, lmbda=0.9)(x)) for x in (rollout, spoilt))
    assert plain["num_valid"] == rollout["mask"].sum() and plain["total"] == other["total"]


def test_a_vector_environment_that_does_not_say_how_it_resets_is_refused():
    vector = gymnasium.make_vec("CartPole-v1", 2)
    vector.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        make_env(lambda: vector)


class Timers(VectorEnv):
    """Copy i shows its time, and is cut after i + 2 steps."""

    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, mode=AutoresetMode.DISABLED, heeds=True):
        self.num_envs, self.heeds, self.time = num_envs, heeds, np.zeros((num_envs, 1), np.float32)
        self.metadata = {"autoreset_mode": mode}

    def reset(self, *, seed=None, options=None):
        self.time[options["reset_mask"] if options and self.heeds else slice(None)] = 0
        return self.time, {}

    def step(self, actions):
        self.time += 1
        cut, info = self.time[:, 0] >= np.arange(self.num_envs) + 2, {}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            info["final_obs"], self.time[cut] = self.time, 0  # with no copy
        return self.time, np.ones(self.num_envs), cut & False, cut, info


class Forgetful(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


class Reusing(gymnasium.Env):
    """Shows its time in an array that it writes over, and is cut after three steps."""

    observation_space, action_space = spaces.Dict(time=spaces.Box(0, 9, (1,))), spaces.Discrete(2)

    def __init__(self):
        self.time = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.time[:] = 0
        return {"time": self.time}, {}

    def step(self, action):
        self.time += 1
        return {"time": self.time}, 1.0, False, bool(self.time[0] == 3), {}


def cartpoles(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": AutoresetMode.DISABLED})


def test_a_hand_written_vector_environment_resets_only_the_copies_that_have_ended():
    assert collect(Timers, 4)["next", "observation"][..., 0].tolist() == [
        [1, 2, 1, 2],
        [1, 2, 3, 1],
        [1, 2, 3, 4],
    ]


@pytest.mark.parametrize(
    "make", [lambda num_envs: Timers(num_envs, heeds=False), lambda num_envs: Forgetful(cartpoles(num_envs))]
)
def test_one_that_resets_all_copies_instead_is_refused(make):
    with pytest.raises(ValueError, match="reset_mask"):
        collect(make, 60)


@pytest.mark.parametrize(
    "make",
    [
        lambda num_envs: SyncVectorEnv([Reusing] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: AsyncVectorEnv([Reusing] * 2, context="fork", autoreset_mode=AutoresetMode.SAME_STEP),
        lambda num_envs: Timers(num_envs, AutoresetMode.SAME_STEP),
    ],
)
def test_a_final_observation_that_the_reset_writes_over_is_refused(make):
    with pytest.raises(ValueError, match="writes over the final observation"):
        collect(make)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_an_array_may_be_reused_in_the_other_modes(mode):
    rollout = collect(lambda num_envs: SyncVectorEnv([Reusing] * num_envs, autoreset_mode=mode), 4)
    assert rollout["next", "observation", "time"][0, :, 0].tolist() == [1, 2, 3, 1]


def test_a_wrapper_keeps_the_statistics_of_the_copies_that_go_on():
    env = make_env(lambda num_envs: RecordEpisodeStatistics(cartpoles(num_envs)), num_envs=4, seed=0)
    after = env.rollout(80, break_when_any_done=False)["next"]
    assert env.take_endings()["episode/r"][:, 0].sum() == after["episode_return"][after["done"]].sum() > 0


def test_a_pool_that_steps_only_some_copies_is_refused():
    pytest.importorskip("envpool")
    with pytest.raises(ValueError, match="batch_size"):
        make_env("envpool:CartPole-v1", num_envs=4, kwargs={"batch_size": 2})


def test_a_pool_has_no_filler_steps_and_follows_cartpoles_physics():
    pytest.importorskip("envpool")
    rollout = collect("envpool:CartPole-v1", steps=60)
    before, after, done = (
        rollout["observation"],
        rollout["next", "observation"],
        rollout["next", "done"][..., 0],
    )
    assert "mask" not in rollout and done.sum() > 3 and rollout["next", "reward"].eq(1).all()
    torch.testing.assert_close(after[..., 2], before[..., 2] + 0.02 * before[..., 3])
    assert after[done][:, 2].abs().min() > 0.2 and before[:, 1:][done[:, :-1]].abs().max() <= 0.05
    assert (rollout == collect("envpool:CartPole-v1", steps=60)).all()
    with pytest.raises(ValueError, match=r"nearest names.*CartPole-v1"):
        make_env("envpool:Cartpole-v1")


def test_a_function_is_given_only_what_it_asks_for_and_its_arguments_win():
    calls = []

    def make(seed, device, size=1, **others):
        calls.append((seed, device, others))
        return Echo()

    make_env(make, num_envs=2, seed=0)
    make_env(make, num_envs=2, seed=0)
    make_env(make, seed=0, kwargs={"seed": 7})
    assert calls[0] != calls[1] and calls[:2] == calls[2:4] and calls[4] == (7, "cpu", {})


def test_gymnasiums_nested_mask_of_a_two_dimensional_choice_is_obeyed():
    class Grid(Echo):
        def observe(self):
            rows = [[[1, 0], [0, 0, 1]], [[0, 1, 0, 0], [0, 1]]]
            self.action_masks = tuple(tuple(np.int8(mask) for mask in row) for row in rows)
            return super().observe()

    space = spaces.MultiDiscrete([[2, 3], [4, 2]])
    assert collect(lambda: Grid(actions=space), 3)["action"].eq(torch.tensor([0, 2, 1, 1])).all()
