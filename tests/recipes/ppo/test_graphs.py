import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from objectives.recipes.ppo.graphs import folded, preallocated


def fold(function, example):
    return folded(make_fx(function)(example), [example])


def kernels(module):
    return [node.target.overloadpacket.__name__ for node in module.graph.nodes if node.op == "call_function"]


def test_constants_and_views_of_weights_are_made_once_and_follow_the_weights():
    weight = torch.randn(2, 3)

    def step(x):
        scale = x.new_full((2,), 3.0) * torch.ones_like(x[0, :2]) / 4
        return (x.view(12).view(4, 3).mm(weight.t()) * scale + (weight * 2).view(3, 2).sum(0)) - 0.1

    module = fold(step, torch.randn(4, 3))
    assert kernels(module) == ["mm", "mul", "mul", "view", "sum", "add", "sub"]
    weight.normal_()
    x = torch.randn(4, 3)
    assert torch.equal(module(x), step(x))


def test_a_constant_that_is_written_into_is_made_anew_at_each_call():
    def step(x):
        direct, through_view = torch.ones_like(x), x.new_full((4,), 2.0)
        through_view.view(2, 2).mul_(x.view(2, 2))
        return direct.add_(x) + through_view

    module, x = fold(step, torch.randn(4)), torch.tensor([1.0, 2.0, 3.0, 4.0])
    assert module(x).tolist() == module(x).tolist() == [4, 7, 10, 13]


def test_a_number_is_not_rounded_to_the_type_of_an_integer_or_a_half():
    def step(x):
        return x.long() * 0.5, x.bfloat16() * 1.003

    x = torch.arange(1.0, 200.0)
    torch.testing.assert_close(fold(step, x)(x), step(x), rtol=0, atol=0)


def keep(function, example):
    return torch.inference_mode()(preallocated(make_fx(function)(example), [example]))


def test_kept_results_follow_the_data_and_the_weights_and_outlive_the_next_call():
    weight = torch.randn(3, 2)

    def step(x):
        hidden = x.mm(weight).tanh()
        hidden.t()[0].mul_(x[:, 0])
        return hidden.view(8), hidden.t().mm(x).sum(0), hidden.isnan()

    run, found, expected = keep(step, torch.randn(4, 3)), [], []
    for _ in range(3):
        weight.normal_()
        x = torch.randn(4, 3)
        found.append(run(x))
        expected.append(step(x))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "left"), [(2**16, ["exp", "sin"]), (2**16 + 2, ["exp", "view", "sin"])])
def test_only_small_results_are_kept_and_their_views_made_once(size, left):
    x = torch.randn(size)
    module = preallocated(make_fx(lambda x: x.exp().view(2, -1).sin())(x), [x])
    assert kernels(module) == left
    assert bool(list(module.buffers())) == (size == 2**16)


def transposes_in_place(x):
    square = x.outer(x.exp())
    return square.view(9).sin(), square.t_().cos()


@pytest.mark.parametrize(
    "step",
    [lambda x: x[x > 0].exp().unsqueeze(0), transposes_in_place],
    ids=["by its data", "in place"],
)
def test_a_step_whose_results_change_shape_stays_right(step):
    run = keep(step, torch.tensor([1.0, -2.0, 3.0]))
    for x in torch.tensor([[-1.0, 2.0, -3.0], [3.0, 1.0, 2.0]]):
        torch.testing.assert_close(run(x), step(x), rtol=0, atol=0)
