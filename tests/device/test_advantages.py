"""Every advantage module, and the way from a TorchRL buffer to a loss, against the CPU."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import PendulumEnv
from torchrl.modules import ValueOperator

import objectives as o
from objectives import advantages
from tests.actors import build, build_tokens
from tests.advantages.test_gae import rollout
from tests.device.tools import never_waiting, single
from tests.tools import same


def steps():
    setup = build("unsummed_normal")
    setup.batch["next"] = rollout(*setup.size)["next"]
    return setup


def tokens():
    setup = build_tokens()
    setup.batch["teacher_log_prob"] = setup.batch["ref_log_prob"]
    setup.batch["episode_id"] = setup.batch["group_id"] * 2 + torch.arange(len(setup.batch)) % 2
    setup.batch["next", "style"] = torch.rand(setup.size).double()
    return setup


def learnt_norm():
    norm = o.ValueNorm()
    norm.update(torch.tensor([3.0, 8.0, -1.0]))
    return norm


MODULES = {
    "GAE": (steps, lambda s: o.GAE(s.critic, gamma=0.9, lmbda=torch.tensor(0.8), value_norm=learnt_norm())),
    "VTrace": (steps, lambda s: o.VTrace(s.actor, s.critic, gamma=0.9)),
    "TDError": (steps, lambda s: o.TDError(s.critic, value_norm=learnt_norm())),
    "Whiten": (steps, lambda s: o.Whiten()),
    "Rescore": (steps, lambda s: o.Rescore(s.actor)),
    "GroupAdvantage": (tokens, lambda s: o.GroupAdvantage()),
    "GDPO": (tokens, lambda s: o.GDPO({("next", "reward"): 1.0, ("next", "style"): 0.3})),
    "FlagUniformGroups": (tokens, lambda s: o.FlagUniformGroups()),
    "OverlongPenalty": (tokens, lambda s: o.OverlongPenalty(5, 3)),
    "TeacherAdvantage": (tokens, lambda s: o.TeacherAdvantage(clamp=0.2)),
    "ReinforcePlusPlus": (tokens, lambda s: o.ReinforcePlusPlus(gamma=0.9, baseline="mean", kl=o.KL(0.1))),
    "TokenGAE": (tokens, lambda s: o.TokenGAE(s.critic, gamma=0.9, lmbda=0.8, kl=o.KL(0.1))),
    "LengthAdaptive": (tokens, lambda s: o.TokenGAE(s.critic, gamma=1.0, lmbda=o.LengthAdaptive(0.5))),
}


def test_no_module_is_left_out():
    assert set(MODULES) == set(advantages.__all__)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("has_float64", [True, False])
def test_a_module_writes_what_it_does_on_the_cpu(request, device, name, has_float64):
    make_setup, make_module = MODULES[name]
    module, batch = make_module(setup := make_setup()), setup.batch
    if not has_float64:
        request.getfixturevalue("without_float64")
        module, batch = module.float(), single(batch)
    expected = module(batch.clone())
    found = module.to(device)(batch.to(device).clone().clear_device_())
    assert {entry.device for entry in found.values(True, True)} == {device}
    same(found.cpu(), expected, 1e-7 if has_float64 else 1e-4)


@pytest.mark.parametrize("has_float64", [True, False])
def test_value_norm_learns_on_the_device(request, device, has_float64):
    if not has_float64:
        request.getfixturevalue("without_float64")
    norm, first, second = o.ValueNorm(None).to(device), 100 + torch.randn(7), 90 + 3 * torch.randn(12)
    for targets in (first, second):
        norm.update(targets.to(device))
    both = torch.cat([first, second])
    there = both.to(device)
    with never_waiting(device):
        found = norm.normalize(there)
    same(found.cpu(), (both - both.mean()) / both.std(correction=0), 1e-4)


@pytest.mark.parametrize("flat", [False, True])
def test_gae_waits_once_on_a_rollout(device, flat):
    if device.type != "standin":
        pytest.skip("only the stand-in counts the waits")
    batch = PendulumEnv().reset(TensorDict({}, [3]))
    batch = PendulumEnv().rollout(9, tensordict=batch, auto_reset=False)
    gae = o.GAE(ValueOperator(torch.nn.Linear(1, 1), ["angle"]), gamma=0.9, lmbda=0.8)
    for step in (batch, batch["next"]):
        step["angle"] = step["th"][..., None]
    expected = gae(batch.clone())["advantage"]
    gae, batch = gae.to(device), (batch.reshape(-1) if flat else batch).to(device)
    before = torch.ops.standin.waits()
    found = gae(batch)["advantage"]
    assert torch.ops.standin.waits() == before + 1
    same(found.cpu().reshape(expected.shape), expected, 1e-4)


def test_a_loss_trains_from_a_buffer_on_the_device(device):
    setup = steps()
    batch = setup.batch.exclude("advantage", "value_target")
    batch["collector", "traj_ids"] = torch.arange(4)[:, None].expand(4, 5)
    loss, gae = o.ppo(setup.actor, setup.critic), o.GAE(setup.critic, gamma=0.9, lmbda=0.8)
    sampler = SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"), truncated_key=None)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20, device=device), sampler=sampler)
    loss.to(device)
    buffer.extend(gae(batch.to(device)).reshape(-1))
    sample = buffer.sample(9)
    with never_waiting(device):
        found = loss(sample)
    loss.cpu()
    same(found.cpu(), loss(gae(batch).reshape(-1)[sample["index"].flatten().cpu()]), 1e-7)
