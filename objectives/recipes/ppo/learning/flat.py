"""All of a small model's parameters as one tensor."""

import torch
from torch import nn


class FlatParameters:
    """Turns `module`'s parameters into views of one tensor, `flat`. Give that one to the optimiser.

    The norm and the optimiser then run one kernel where they would run one for each weight and bias. With
    small networks on a CPU, that is a good part of a step. Move the module to its device first.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parts = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.flat = nn.Parameter(nn.utils.parameters_to_vector(self._parts).detach())
        nn.utils.vector_to_parameters(self.flat.detach(), self._parts)

    def take_gradients(self) -> None:
        """After ``backward``, move the gradients from the module's parameters to `flat`."""
        gradients = [torch.zeros_like(part) if part.grad is None else part.grad for part in self._parts]
        self.flat.grad = torch.cat([gradient.flatten() for gradient in gradients])
        for part in self._parts:
            part.grad = None
