"""Set-ups like TorchRL's own PPO, A2C, IMPALA and MAPPO scripts. Nothing in them may be refused."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torchrl import envs, modules
from torchrl import objectives as theirs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

import objectives as o
from objectives import compat as ours
from tests.compat.torchrl.sides import result
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")
FRAMES = 96


class Arcade(gymnasium.Env):
    """A game with three lives. As on an Atari, the screen often stands still and repeats itself."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 4, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self):
        self.ale = SimpleNamespace(lives=lambda: self.lives)
        self.lives = 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lives, self.paddle = 3, 1
        return self.screen(), {}

    def step(self, action):
        self.paddle = int(np.clip(self.paddle + (0, 0, 1)[int(action)], 0, 3))
        if self.np_random.random() < 0.15:
            self.lives, self.paddle = self.lives - 1, 1
        return self.screen(), 7.0 * (self.paddle == 2), self.lives == 0, False, {}

    def screen(self):
        pixels = np.zeros((4, 4, 3), np.uint8)
        pixels[3, self.paddle] = 200
        return pixels


def atari(copies, *last):
    def game():
        return envs.GymWrapper(Arcade(), categorical_action_encoding=True).append_transform(
            envs.EndOfLifeTransform()
        )

    steps = envs.Compose(
        envs.ToTensorImage(in_keys=["pixels"], out_keys=["stack"]),
        envs.CatFrames(N=4, dim=-3, in_keys=["stack"]),
        envs.RewardSum(),
        envs.StepCounter(max_steps=20),
        envs.SignTransform(in_keys=["reward"]),
        *last,
    )
    env = envs.TransformedEnv(envs.SerialEnv(copies, game) if copies else game(), steps)
    trunk = torch.nn.Sequential(modules.ConvNet(12, num_cells=[2], kernel_sizes=3), torch.nn.Linear(8, 8))
    head = modules.ProbabilisticActor(
        TensorDictModule(torch.nn.Linear(8, 3), ["features"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    both = modules.ActorValueOperator(
        TensorDictModule(trunk, ["stack"], ["features"]),
        head,
        modules.ValueOperator(torch.nn.Linear(8, 1), ["features"]),
    )
    keys = {"done": "end-of-life", "terminated": "end-of-life"}
    return env, both.get_policy_operator(), both.get_value_operator(), keys


def tanh_actor(env, network, group=()):
    bounds = env.full_action_spec_unbatched[env.action_key].space
    parameters = [(*group, "loc"), (*group, "scale")]
    return modules.ProbabilisticActor(
        TensorDictModule(network, [(*group, "observation")], parameters),
        parameters,
        [env.action_key],
        spec=env.full_action_spec_unbatched,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": bounds.low, "high": bounds.high, "tanh_loc": False},
        return_log_prob=True,
    )


def mujoco(norm):
    clip = envs.ClipTransform(in_keys=["observation"], low=-10, high=10)
    steps = envs.Compose(norm, clip, envs.RewardSum(), envs.StepCounter(25), envs.DoubleToFloat())
    env = envs.TransformedEnv(envs.GymEnv("Hopper-v5"), steps)
    network = torch.nn.Sequential(modules.MLP(11, 3, num_cells=[8]), AddStateIndependentNormalScale(3))
    critic = modules.ValueOperator(modules.MLP(11, 1, num_cells=[8]), ["observation"])
    return env, tanh_actor(env, network), critic, {}


def vmas(centralised):
    env = envs.VmasEnv("balance", num_envs=4, max_steps=10, n_agents=2)
    env = env.append_transform(envs.RewardSum([env.reward_key], [("agents", "episode_reward")]))
    size, options = env.observation_spec["agents", "observation"].shape[-1], {"depth": 1, "num_cells": 8}
    network = modules.MultiAgentMLP(size, 4, 2, centralized=False, share_params=True, **options)
    actor = tanh_actor(env, torch.nn.Sequential(network, modules.NormalParamExtractor()), ["agents"])
    value = modules.MultiAgentMLP(size, 1, 2, centralized=centralised, share_params=True, **options)
    keys = {name: ("agents", name) for name in ("reward", "done", "terminated")}
    return env, actor, modules.ValueOperator(value, [("agents", "observation")]), keys


def with_a_done_for_each_agent(rollout):
    for name in ("done", "terminated") if "agents" in rollout else ():
        flag = rollout["next", name].unsqueeze(-1)
        rollout["next", "agents", name] = flag.expand(rollout["next", "agents", "reward"].shape)
    return rollout


SET_UPS = {
    "atari": lambda: atari(0),
    "atari, several copies, VecNorm": lambda: atari(2, envs.VecNorm(in_keys=["stack"])),
    "mujoco, VecNorm": lambda: mujoco(envs.VecNorm(in_keys=["observation"], decay=0.99999, eps=1e-2)),
    "mujoco, VecNormV2": lambda: mujoco(envs.VecNormV2(in_keys=["observation"], reduce_batch_dims=True)),
    "mappo": lambda: vmas(centralised=True),
}


def entry(batch, key):
    return batch.get(("agents", key), batch.get(key, None))


@torch.no_grad()
def by_torchrl(rollout, critic, lmbda, keys):
    gae = theirs.value.GAE(gamma=0.875, lmbda=lmbda, value_network=critic, deactivate_vmap=True)
    # With done="end-of-life", as in its scripts, TorchRL would sum across a time limit.
    gae.set_keys(**keys | ({} if "reward" in keys else {"done": "stop"}))
    rollout["next", "stop"] = rollout["next", "done"] | rollout["next"].get("end-of-life", False)
    return gae(rollout)


def check(env, actor, critic, keys):
    """Two rollouts, so that the second begins in the middle of an episode."""
    layout = o.Agents() if "reward" in keys else o.Steps()
    # On the policy that acted, V-trace is GAE with lmbda = 1.
    estimators = {
        1.0: o.VTrace(actor, critic, gamma=0.875, layout=layout),
        0.75: o.GAE(critic, gamma=0.875, lmbda=0.75, layout=layout),
    }
    native = o.ppo(actor, critic, layout=layout)
    names = ["ClipPPOLoss", "A2CLoss"]
    losses = [[getattr(library, name)(actor, critic) for library in (ours, theirs)] for name in names]
    for module in (native, *estimators.values(), *losses[0], *losses[1]):
        module.set_keys(**keys)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(FRAMES), sampler=SamplerWithoutReplacement(), batch_size=FRAMES // 2
    )
    env.set_seed(0)
    options = {"frames_per_batch": FRAMES, "total_frames": 2 * FRAMES, "postproc": with_a_done_for_each_agent}
    for rollout in Collector(env, actor, **options):
        for lmbda, estimator in estimators.items():
            found, expected = estimator(rollout.clone()), by_torchrl(rollout.clone(), critic, lmbda, keys)
            for key in ("advantage", "value_target"):
                same(entry(found, key), entry(expected, key), 1e-3)
        same(entry(estimator(found.clone()), "advantage"), entry(found, "advantage"))  # as in a second epoch
        report = o.audit(native, found)
        assert report.ok, report
        buffer.extend(found.reshape(-1))
        out = native(buffer.sample())
        assert abs(out["kl_approx"]) < 1e-4
        for pair in losses:
            batch = expected.reshape(-1)[torch.randperm(FRAMES)[:32]]
            (_, *found), (_, *wanted) = (result(loss, batch) for loss in pair)
            same(found, wanted, 1e-4)


@pytest.mark.parametrize("name", SET_UPS)
def test_advantages_and_gradients_are_torchrls(name):
    pytest.importorskip({"mujoco": "mujoco", "mappo": "vmas"}.get(name.split(",")[0], "gymnasium"))
    torch.manual_seed(0)
    check(*SET_UPS[name]())
