"""Users' own TorchRL environments, whose right numbers are known."""

import functools

import pytest
import torch
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Binary, Bounded, Categorical, Composite, OneHot, Unbounded

from objectives import GAE, ppo
from objectives.networks import make_actor, make_critic
from objectives.recipes.ppo import MAPPOConfig, episode_returns, load_policy, train
from objectives.recipes.run import RunError
from objectives_envs import make_env
from tests.recipes.ppo.helpers import rows, tiny


class Clocks(envs.EnvBase):
    """Two copies that are cut after 3 and 4 steps. Each step pays 1, and only the first copy succeeds."""

    def __init__(self, *, reward="reward", paid=(1,), flags=(1,), resets=False, dtype=torch.float32):
        super().__init__(batch_size=[2])
        self.resets, self.time, self.shown = resets, torch.zeros(2, 1), torch.zeros(2, 1)
        entries = {"time": Unbounded((2, 1)), "digits": Unbounded((2, 1), dtype=torch.uint8)}
        self.observation_spec = Composite(entries, is_success=Binary(1, (2, 1), dtype=torch.bool), shape=[2])
        self.action_spec = Bounded(-1, 1, (2, 1), dtype=dtype)
        self.reward_spec = Composite({reward: Unbounded((2, *paid))}, shape=[2])
        flag = Categorical(2, (2, *flags), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[2])

    def _show(self):
        seen = {"time": self.shown.copy_(self.time), "digits": self.time.byte()}  # in a tensor that it reuses
        return TensorDict(seen, [2]).set("is_success", torch.tensor([[True], [False]]))

    def _reset(self, tensordict):
        self.time[
            slice(None) if tensordict is None else tensordict.get("_reset", torch.ones(2)).view(2) > 0
        ] = 0
        return self._show().update(self.full_done_spec.zero())

    def _step(self, tensordict):
        assert tensordict["action"].dtype is self.action_spec.dtype
        self.time += 1
        cut = self.time >= torch.tensor([[3], [4]])
        self.time *= ~cut if self.resets else 1
        cut = cut.view(self.full_done_spec["done"].shape)
        flags = {"done": cut, "truncated": cut.clone(), "terminated": cut & False}
        return self._show().update(flags).update(self.full_reward_spec.zero() + 1)

    def _set_seed(self, seed):
        pass


def natively():
    """As TorchRL's wrappers of Isaac Lab and mjlab mark themselves."""
    env = Clocks(resets=True)
    env._torchrl_native_autoreset = True
    return env


SELF_RESETTING = [
    natively,
    lambda: Clocks(resets=True, auto_reset=True),
    lambda: Clocks(resets=True, auto_reset=True, auto_reset_replace=False),
]


@pytest.mark.parametrize(("make", "final"), [(Clocks, 3), *((make, 2) for make in SELF_RESETTING)])
def test_an_episode_ends_in_its_own_last_state_or_else_in_the_one_before(make, final):
    rollout = make_env(make).rollout(5, break_when_any_done=False)[0]
    for key in ("time", "digits"):
        assert rollout[key].flatten().tolist() == [0, 1, 2, 0, 1]
        assert rollout["next", key].flatten().tolist() == [1, 2, final, 1, 2]


@pytest.mark.parametrize("make", SELF_RESETTING)
def test_a_success_that_the_reset_has_erased_is_not_taken_for_a_failure(tmp_path, make):
    summary = train(tiny(tmp_path, env=make, frames=64))
    assert summary["eval_return"] == 3.5 and "eval_success" not in summary
    assert "is_success" not in rows(tmp_path)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flags": ()},
        {"flags": (1, 1)},
        {"paid": ()},
        {"paid": (1, 1)},
        {"reward": ("task", "reward")},
        {"reward": "score"},
        {"dtype": torch.float64},
    ],
    ids=str,
)
def test_one_number_for_each_copy_is_read_in_any_shape_and_under_any_key(tmp_path, options):
    summary = train(tiny(tmp_path, env=(make := lambda: Clocks(**options)), frames=64))
    assert (summary["eval_return"], summary["eval_success"]) == (3.5, 0.5)
    assert rows(tmp_path)[0]["return"] == pytest.approx((10 * 3 + 8 * 4) / 18)
    for policy in (load_policy(tmp_path, env=make), make_actor(make())):
        assert episode_returns(make(), policy).tolist() == [3, 4]


class Heedless(Clocks):
    def _reset(self, tensordict):
        return super()._reset(None)


class Noisy(Clocks):
    def _reset(self, tensordict):
        self.noise = torch.rand(2, 1)
        return super()._reset(tensordict)


class Stateless(Clocks):
    def _reset(self, tensordict):
        return self._show().update(self.full_done_spec.zero()).set("time", torch.zeros(2, 1))

    def _step(self, tensordict):
        self.time = tensordict["time"].clone()
        outcome = super()._step(tensordict).clone()
        self.time = self.shown.zero_().clone()
        return outcome


@pytest.mark.parametrize("make", [Heedless, lambda: Heedless().append_transform(envs.StepCounter())])
def test_a_simulator_that_resets_all_copies_for_one_is_refused(tmp_path, make):
    with pytest.raises(RunError, match=r'Heedless.*"_reset"'):
        train(tiny(tmp_path, env=make, frames=64, eval_episodes=0))


@pytest.mark.parametrize("make", [Noisy, Stateless])
def test_a_reset_may_draw_noise_for_all_copies_or_leave_the_choice_to_torchrl(tmp_path, make):
    assert train(tiny(tmp_path, env=make, frames=64))["eval_return"] == 3.5


@pytest.mark.parametrize("wrap", [lambda kind: kind, lambda kind: functools.partial(kind, paid=())])
def test_a_class_is_given_what_its_constructor_asks_for(wrap):
    given = []

    class Asking(Clocks):
        def __init__(self, num_envs, seed=None, device=None, paid=(1,)):
            super().__init__(paid=paid)
            given.append((num_envs, seed is not None, device))

    make_env(wrap(Asking), num_envs=2, seed=0)
    assert given == [(2, True, "cpu")]


def test_success_is_evaluated_under_both_of_its_names(tmp_path):
    make = lambda: Clocks().append_transform(envs.RenameTransform(["is_success"], ["success"]))  # noqa: E731
    assert train(tiny(tmp_path, env=make, frames=64))["eval_success"] == 0.5


def test_rewards_that_belong_to_nobody_are_refused(tmp_path):
    with pytest.raises(RunError, match=r"reward.*\[2\]"):
        train(tiny(tmp_path, env=lambda: Clocks(paid=(2,))))
    with pytest.raises(ValueError, match=r"reward.*\[2\]"):
        episode_returns(env := Clocks(paid=(2,)), make_actor(env))
    with pytest.raises(RunError, match=r"player0.*group"):
        train(tiny(tmp_path, env=lambda: envs.TicTacToeEnv(single_player=True)))


@pytest.mark.parametrize(
    "name",
    [
        "loc",
        "scale",
        "action_log_prob",
        "state_value",
        "advantage",
        "priority_weight",
        "policy_version",
        "index",
    ],
)
def test_an_observation_that_training_would_overwrite_or_misread_is_refused(tmp_path, name):
    with pytest.raises(RunError, match=f'"{name}".*RenameTransform'):
        train(tiny(tmp_path, env=lambda: Clocks().append_transform(envs.RenameTransform(["time"], [name]))))


def test_numbers_that_are_called_mask_are_an_observation():
    env = Clocks().append_transform(envs.RenameTransform(["time"], ["mask"]))
    assert "mask" in make_actor(env).in_keys


class Doors(envs.EnvBase):
    """In each of four steps one of three doors is open, and only that one pays."""

    def __init__(self, key):
        super().__init__()
        self.key, self.action_spec = key, Categorical(3)
        self.observation_spec = Composite({key: Binary(3, dtype=torch.bool), "observation": Unbounded(1)})

    def _reset(self, tensordict):
        self.time = 0
        return self._show()

    def _show(self):
        return TensorDict({self.key: torch.arange(3) == self.time % 3, "observation": torch.zeros(1)})

    def _step(self, tensordict):
        reward, self.time = (tensordict["action"] == self.time % 3).float().view(1), self.time + 1
        return self._show().update({"reward": reward, "done": torch.tensor([self.time == 4])})

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Doors("legal").append_transform(envs.ActionMask(mask_key="legal")), {}),
        (lambda: Doors(("a", "b")).append_transform(envs.ActionMask(mask_key=("a", "b"))), {}),
        (lambda: Doors("mask"), {}),
        (lambda: Doors("action_mask"), {"actor_inputs": ("observation", "action_mask")}),
    ],
)
def test_an_action_mask_holds_under_any_name_and_as_an_input(tmp_path, make, options):
    summary = train(tiny(tmp_path, env=make, frames=128, entropy_coef=0.1, **options))
    assert summary["eval_return"] == 4
    assert [(row["return"], row["entropy"]) for row in rows(tmp_path)] == [(4, 0)] * 2
    assert episode_returns(make(), make_actor(make())) == 4


def test_flags_that_may_be_a_mask_inside_a_batch_are_refused(tmp_path):
    def one():
        doors = Doors("legal")
        doors.reward_spec = Unbounded(1)
        return doors.append_transform(envs.ActionMask(mask_key="legal"))

    def make():
        return envs.SerialEnv(2, one)

    with pytest.raises(RunError, match=r'"legal".*ActionMask'):
        train(tiny(tmp_path, env=make))
    env = make().append_transform(envs.ActionMask(mask_key="legal"))
    assert episode_returns(env, make_actor(env)).tolist() == [4, 4]


def test_networks_for_an_environment_in_double_precision_train():
    env = Clocks(dtype=torch.float64).append_transform(lambda entries: entries.clone())
    actor, critic = make_actor(env), make_critic(env)
    with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.RANDOM):
        batch = GAE(critic, gamma=0.9, lmbda=0.9)(env.rollout(3, actor))
    assert abs(ppo(actor, critic)(batch)["kl_approx"]) < 1e-6


def test_networks_come_from_a_batch_that_has_not_started():
    assert make_actor(envs.SerialEnv(2, envs.PendulumEnv), memory="gru").out_keys


class Shift(envs.EnvBase):
    """Three agents work for four steps, but the first is done after two. A step pays 1 to each or to all."""

    def __init__(self, shared):
        super().__init__()
        flag, self.shared = Categorical(2, (3, 1), dtype=torch.bool), shared
        self.observation_spec = Composite(agents=Composite(observation=Unbounded((3, 1)), shape=[3]))
        self.action_spec = Composite(agents=Composite(action=Categorical(2, (3,)), shape=[3]))
        own = Composite(agents=Composite(reward=Unbounded((3, 1)), shape=[3]))
        self.reward_spec = Unbounded(1) if shared else own
        self.done_spec = Composite(agents=Composite(done=flag, shape=[3]), done=flag[0])

    def _reset(self, tensordict):
        self.time = 0
        return self.observation_spec.zero()

    def _step(self, tensordict):
        self.time += 1
        done = self.time >= torch.tensor([[2], [4], [4]])
        step = (self.observation_spec.zero() + self.time).update(self.full_reward_spec.zero() + 1)
        return step.set(("agents", "done"), done).set("done", done.all(0))

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("shared", [False, True])
def test_an_agent_that_is_done_is_not_trained_on_while_the_others_go_on(tmp_path, shared):
    sizes = {"num_envs": 2, "frames": 16, "frames_per_batch": 16}
    assert train(tiny(tmp_path, MAPPOConfig, env=lambda: Shift(shared), **sizes))["eval_return"] == 4
    assert rows(tmp_path)[0]["num_valid"] == 4 * (2 + 4 + 4)


@pytest.mark.parametrize("make", SELF_RESETTING[:2])
def test_a_time_limit_that_cannot_reset_the_simulator_is_refused(tmp_path, make):
    with pytest.raises(RunError, match=r"StepCounter.*resets itself"):
        train(tiny(tmp_path, env=lambda: make().append_transform(envs.StepCounter(2))))


@pytest.mark.parametrize("spec", [OneHot(3), Categorical(3, dtype=torch.int32), Binary(2, dtype=torch.bool)])
def test_a_policy_gives_its_actions_the_type_that_the_environment_declares(tmp_path, spec):
    class Typed(Doors):
        def __init__(self):
            super().__init__("open")
            self.action_spec = spec.clone()

        def _step(self, tensordict):
            assert tensordict["action"].dtype is spec.dtype
            return super()._step(tensordict.copy().set("action", torch.tensor(0)))

    train(tiny(tmp_path, env=Typed, frames=64, actor_inputs=("observation",)))
    policy = load_policy(tmp_path, env=Typed)
    assert episode_returns(Typed(), policy) == 2
    assert policy.export().module()({"observation": torch.zeros(2, 1)})["action"].dtype is spec.dtype
