"""On a device a loss keeps the laws, gives the CPU's numbers, and never makes the host wait."""

import contextlib
import copy

import pytest
import torch

import objectives as o
from objectives.testing import check_laws
from tests.actors import KINDS, build, build_tokens
from tests.core.test_laws import QUICK, STEP_LOSSES, TOKEN_LOSSES
from tests.device.tools import never_waiting, single
from tests.tools import close, same

LOSSES = [*KINDS, *TOKEN_LOSSES]
WAIT_ELSEWHERE = ("opaque", "recurrent")  # in torch's KL of a distribution of its own, and in TorchRL's GRU


def loss_and_batch(name):
    if name in TOKEN_LOSSES:
        setup = build_tokens()
        return TOKEN_LOSSES[name](setup, o.KL(0.2, adapt=o.Band(0.01))), setup.batch
    setup = build(name)
    return STEP_LOSSES["everything"](o.mappo if name.startswith("agents") else o.ppo, setup), setup.batch


def assert_as_on_the_cpu(loss, batch, device, tolerance, may_wait=False):
    expected = o.accumulate(loss, batch, micro_batch_size=3)
    gradients = [weight.grad for weight in loss.parameters()]
    loss.zero_grad()
    loss, batch = loss.to(device), batch.to(device)
    loss(batch)  # what is found out about a device is found out once
    with contextlib.nullcontext() if may_wait else never_waiting(device):
        whole = loss(batch)
        whole["total"].backward()
        merged = loss.merge([loss(batch, totals=loss.count(batch))])
    assert {value.device for value in (*whole.values(), *merged.values())} == {device}
    loss.zero_grad()
    split = o.accumulate(loss, batch, micro_batch_size=3)
    sampled = "entropy" in expected and not torch.allclose(whole["entropy"], split["entropy"])
    drawn = ["entropy", "loss_entropy", "total"] if sampled else []  # an entropy without a closed form
    for found in (whole, merged, split):
        same(found.cpu().exclude(*drawn), expected.exclude(*drawn), tolerance)
    if not sampled:
        same([None if w.grad is None else w.grad.cpu() for w in loss.parameters()], gradients, tolerance)


@pytest.mark.parametrize("name", LOSSES)
def test_the_laws_hold(device, name):
    loss, batch = loss_and_batch(name)
    advantage = o.GroupAdvantage() if name in TOKEN_LOSSES else None
    report = check_laws(loss.to(device), batch.to(device), laws=QUICK, advantage=advantage)
    assert report.ok, report


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["composite", "grpo"])
def test_a_loss_is_one_graph(device, name):
    loss, batch = loss_and_batch(name)
    report = check_laws(loss.to(device), batch.to(device), laws=11)
    assert report.ok, report


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_cpus_numbers_and_never_waits(device, name):
    assert_as_on_the_cpu(*loss_and_batch(name), device, 1e-7, may_wait=name in WAIT_ELSEWHERE)


@pytest.mark.parametrize("name", ["composite", "tanh_normal", "agents_masked", *TOKEN_LOSSES])
def test_it_does_so_without_float64(device, without_float64, name):
    loss, batch = loss_and_batch(name)
    assert_as_on_the_cpu(loss.float(), single(batch), device, 1e-4)


@pytest.mark.parametrize("name", ["composite", "grpo"])
def test_the_checks_need_no_float64(device, without_float64, name):
    loss, batch = loss_and_batch(name)
    loss, batch = loss.float(), single(batch)
    expected = [finding.check for finding in o.audit(loss, batch).findings]
    loss, batch = loss.to(device), batch.to(device)
    assert [finding.check for finding in o.audit(loss, batch).findings] == expected != []
    assert check_laws(loss, batch, laws=QUICK).ok


def test_numbers_that_are_scheduled_on_the_host_are_followed_without_a_wait(device):
    setup, clip, coef = build_tokens(), torch.tensor(0.2), torch.tensor(0.1)
    loss = o.gspo(setup.actor, clip=clip, kl=o.KL(coef), correction=o.Correction(max_weight=1.1))
    loss.to(device)(setup.batch.to(device))
    clip.fill_(0.01), coef.fill_(0.7)
    assert_as_on_the_cpu(loss.cpu(), setup.batch, device, 1e-7)


def test_a_packed_batch_never_waits(device):
    setup = build_tokens()
    packed = o.pack(setup.batch.to(device), max_tokens=16)
    same(packed.cpu(), o.pack(setup.batch, max_tokens=16))
    assert_as_on_the_cpu(o.gspo(setup.actor, reduction="sequence_mean"), packed.cpu(), device, 1e-7)


def test_a_loss_that_has_no_actor_is_checked_on_the_device(device):
    setup = build_tokens()
    batch = setup.actor(setup.batch).detach().to(device)
    assert check_laws(o.grpo(None), batch, laws=QUICK).ok


@pytest.mark.parametrize("coef", [0.2, torch.tensor(0.2, dtype=torch.float64)], ids=["number", "scheduled"])
def test_a_kl_works_without_float64(device, without_float64, coef):
    setup = build_tokens(dtype=torch.float32)
    loss = o.grpo(setup.actor, kl=o.KL(coef))
    expected = loss(setup.batch)["loss_kl"]
    close(loss.to(device)(setup.batch.to(device))["loss_kl"].cpu(), expected)


def test_a_kl_adapts_and_is_saved_without_float64(device, without_float64):
    kl = o.KL(0.2, adapt=o.Band(0.01)).to(device).half()
    kl.update(torch.tensor(0.5, device=device))
    home = o.KL(1.0)
    home.load_state_dict(kl.state_dict())
    close(home.coef, 0.3, 1e-7)
    assert copy.deepcopy(kl).cpu().coef.dtype == torch.float64


def test_a_check_leaves_the_devices_generator_alone(device):
    loss, batch = loss_and_batch("tanh_normal")  # whose entropy is sampled
    before = torch.get_device_module(device).get_rng_state(device)
    o.audit(loss.to(device), batch.to(device))
    assert torch.equal(torch.get_device_module(device).get_rng_state(device), before)
