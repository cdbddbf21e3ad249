import copy

import torch

from objectives.recipes.ppo import FlatParameters


def test_adam_on_the_flat_tensor_equals_adam_on_each_parameter():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    model[0].bias.requires_grad_(False)
    model.unused = torch.nn.Parameter(torch.ones(4))
    plain, weights = copy.deepcopy(model), FlatParameters(model)
    flat_adam, adam = torch.optim.Adam([weights.flat], lr=0.1), torch.optim.Adam(plain.parameters(), lr=0.1)
    for inputs in torch.randn(3, 7, 3):
        adam.zero_grad()
        for network in (model, plain):
            network(inputs).square().sum().backward()
        weights.take_gradients()
        flat_adam.step()
        adam.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
