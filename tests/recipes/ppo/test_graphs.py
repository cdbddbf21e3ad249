import torch
from torch.fx.experimental.proxy_tensor import make_fx

from objectives.recipes.ppo.graphs import folded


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
