import copy

import pytest
import torch

from objectives.recipes.run import GuardedStep
from tests.envs.host_reads import NoHostReads


def guarded(model, max_grad_norm=0.5):
    return GuardedStep(
        torch.optim.Adam(model.parameters(), lr=0.1, eps=0.1, fused=True), max_grad_norm=max_grad_norm
    )


def take(step, total):
    total.backward()
    return step(total)


@pytest.mark.parametrize("max_grad_norm", [0.5, 1e3, None])
def test_a_step_equals_clipping_and_then_adam(max_grad_norm):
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
def test_a_non_finite_step_and_all_after_it_leave_weights_and_moments_alone(bad):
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


def test_an_optimiser_that_cannot_skip_is_refused():
    with pytest.raises(ValueError, match="fused=True"):
        GuardedStep(torch.optim.Adam(torch.nn.Linear(1, 1).parameters()), max_grad_norm=None)
