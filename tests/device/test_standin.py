"""The stand-in behaves as CUDA does. `make gpu` holds CUDA to the same tests."""

import pytest
import torch

from tests.device.tools import devices, never_waiting

MIXED = {
    "sum": lambda x: x + torch.ones(3),
    "product": lambda x: x[None] @ torch.ones(3, 1),
    "join": lambda x: torch.cat([x, torch.ones(3)]),
    "stacked number": lambda x: torch.stack([x[0], torch.ones(())]),
    "choice": lambda x: torch.where(torch.ones(3, dtype=torch.bool), x, x),
    "into the host": lambda x: torch.ones(()).add_(x[0]),
    "index of a host tensor": lambda x: torch.ones(3)[x.long()],
    "the host's generator": lambda x: x.normal_(generator=torch.Generator()),
    "the host's random state": lambda x: torch.Generator(x.device).set_state(torch.get_rng_state()),
    "numpy": lambda x: x.numpy(),
}
WAITS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.all()),
    "list": lambda x: x.tolist(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "upload": lambda x: x.new_tensor([1.0, 2.0]),
}


@pytest.mark.parametrize("case", MIXED)
def test_it_refuses_the_hosts_things(device, case):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|generator|RNG state"):
        MIXED[case](torch.ones(3, device=device))


def test_it_refuses_another_index(device, on_standin):
    first, second = (torch.ones(3, device=each) for each in devices(device.type))
    with pytest.raises(RuntimeError, match="same device"):
        first + second


@pytest.mark.parametrize("case", WAITS)
def test_a_wait_is_seen(device, case):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="synchronizing"), never_waiting(device):
        WAITS[case](x)


def test_it_takes_a_number_from_the_host_without_waiting(device):
    x = torch.arange(3.0, device=device, requires_grad=True)
    with never_waiting(device):
        (torch.tensor(2.0) * x.square()).sum().backward()
    assert x.grad.device == device and x.grad.tolist() == [0, 4, 8]


def test_it_draws_from_its_own_generator(device):
    before = torch.get_rng_state()
    first, second = (torch.nn.functional.dropout(torch.ones(99, device=device)) for _ in range(2))
    assert torch.equal(before, torch.get_rng_state()) and not torch.equal(first, second)


def test_it_can_lack_float64(device, without_float64):
    with pytest.raises(TypeError, match="no float64"):
        torch.mul(torch.ones((), device=device), torch.ones((), dtype=torch.float64))
