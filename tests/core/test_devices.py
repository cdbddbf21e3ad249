"""What only happens between two devices, tried with stand-ins for the second."""

import pytest
import torch

import objectives as o
from objectives._utils.numerics import bound
from objectives.batch.metrics import Setting
from tests.tools import batch_of, close, f64, policy_loss


class Elsewhere(torch.nn.Parameter):
    """Has a value, and claims another device. What is computed from a `Parameter` is a plain tensor."""

    device = torch.device("meta")


def test_a_metric_from_another_device_keeps_its_value():
    metrics = {"rate": Setting(Elsewhere(f64(0.3), requires_grad=False))}
    loss = policy_loss(lambda step: o.Surrogate(step.ratio, metrics=metrics))
    close(loss(batch_of(log_prob=[0.0], advantage=[1.0]))["rate"], 0.3)


@pytest.mark.parametrize("sides", [lambda limit: (limit, 2.0), lambda limit: (0.5, limit)])
def test_a_bound_on_the_device_is_not_read_beside_one_that_is_a_number(sides):
    """A meta tensor has no values, so that any read on the host raises."""
    assert bound(torch.ones(3, device="meta"), *sides(torch.ones((), device="meta"))).is_meta
