import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from objectives import ppo
from objectives.recipes.run import GuardedStep, RunError
from tests.envs.host_reads import NoHostReads


@pytest.fixture(params=["fused", "as on MPS with torch 2.11"])
def any_kernel(request, monkeypatch):
    if request.param != "fused":
        kernel, ignored = torch._fused_adam_, {"grad_scale": None, "found_inf": None}
        monkeypatch.setattr(torch, "_fused_adam_", lambda *args, **kwargs: kernel(*args, **kwargs | ignored))


def guarded(model, max_grad_norm=0.5):
    return GuardedStep(
        torch.optim.Adam(model.parameters(), lr=0.1, eps=0.1, fused=True), max_grad_norm=max_grad_norm
    )


def take(step, total):
    total.backward()
    norm = step.clip(total)
    step.step()
    return norm


@pytest.mark.parametrize("max_grad_norm", [0.5, 1e3, None])
def test_a_step_equals_clipping_and_then_adam(any_kernel, max_grad_norm):
    model = torch.nn.Linear(3, 2)
    plain = copy.deepcopy(model)
    step, adam = guarded(model, max_grad_norm), torch.optim.Adam(plain.parameters(), lr=0.1, eps=0.1)
    for inputs in torch.randn(4, 5, 3):
        norm = take(step, model(inputs).square().sum())
        adam.zero_grad()
        plain(inputs).square().sum().backward()
        torch.testing.assert_close(
            norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm or 1e9)
        )
        adam.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "bad",
    [
        lambda weight: weight.sum() * torch.nan,
        lambda weight: weight.sum() + torch.inf,  # with a finite gradient
        lambda weight: (weight - weight.detach()).sqrt().sum(),  # with a finite loss
    ],
)
def test_a_non_finite_step_and_all_after_it_leave_weights_and_moments_alone(any_kernel, bad):
    model = torch.nn.Linear(3, 2, bias=False)
    step = guarded(model)
    take(step, model.weight.sum())
    before = copy.deepcopy([model.state_dict(), step.optimizer.state_dict()["state"]])
    take(step, bad(model.weight))
    take(step, model.weight.sum())
    torch.testing.assert_close(
        [model.state_dict(), step.optimizer.state_dict()["state"]], before, rtol=0, atol=0
    )


def test_a_step_reads_nothing_from_the_device():
    model = torch.nn.Linear(3, 2)
    step, before = guarded(model), model.weight.clone()
    with NoHostReads():
        take(step, model.weight.sum())
    assert (model.weight < before).all()


def test_an_optimiser_that_is_not_fused_clips_and_skips_too():
    model = torch.nn.Linear(1, 1, bias=False)
    step, before = (
        GuardedStep(torch.optim.SGD(model.parameters(), lr=1), max_grad_norm=0.5),
        model.weight.item(),
    )
    for factor in (3, torch.nan):
        take(step, factor * model.weight.sum())
    assert model.weight.item() == pytest.approx(before - 0.5)


def test_the_check_audits_the_batch_whose_step_was_skipped_first():
    actor = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["log_prob"])
    loss, step = ppo(actor, None), guarded(actor)
    sound = TensorDict(
        observation=torch.randn(2, 3), old_log_prob=torch.zeros(2), advantage=torch.ones(2), batch_size=[2]
    )
    batches = [sound.clone() for _ in range(4)]
    batches[1]["old_log_prob"][0] = batches[2]["advantage"][0] = torch.nan
    take(step, loss(sound)["total"])
    step.check(loss, [sound])
    for batch in batches:
        take(step, loss(batch)["total"])
    with pytest.raises(RunError, match=r'not finite.*"old_log_prob"'):
        step.check(loss, batches)
