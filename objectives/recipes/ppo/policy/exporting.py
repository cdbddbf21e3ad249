"""A policy as a program of ``torch.export``."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from objectives._utils.keys import path
from objectives.networks.actor import ActorNetwork


def export(policy: Any, example: TensorDictBase) -> torch.export.ExportedProgram:
    """Export `policy`. `example` is a batch of one observation from its environment."""
    program = _Program(policy)
    entries = torch.cat([example, example]).to(policy.version.device)  # a size of 1 would be fixed
    with torch.no_grad():
        policy.choose(entries, explore=False)  # which adds an empty memory
    inputs = {name: entries[key].clone() for name, key in program.inputs.items()}
    sizes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
    return torch.export.export(program, (inputs,), dynamic_shapes=(sizes,))


class _Program(nn.Module):
    """The policy on dictionaries of tensors. It returns the memory's next state under its input's name."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy
        self.inputs = _by_name(key for key in policy.in_keys if path(key)[-1] != "is_init")
        networks = [module for module in policy.modules() if isinstance(module, ActorNetwork)]
        self.actions = _by_name(key for network in networks for key in network.action_keys)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        entries = TensorDict({key: inputs[name] for name, key in self.inputs.items()})
        self.policy.choose(entries, explore=False)
        self.policy.translator.cast(entries)
        keys = {_name(key): ("next", key) for key in self.policy.state_keys} | self.actions
        return {name: entries[key].detach() for name, key in keys.items()}


def _by_name(keys: Iterable[Any]) -> dict[str, Any]:
    """Map each key's dotted name to the key, in alphabetical order. Two keys with one name are refused."""
    named: dict[str, Any] = {}
    for key in sorted(keys, key=_name):
        if (other := named.setdefault(_name(key), key)) != key:
            raise ValueError(f'{other} and {key} would both be exported as "{_name(key)}". Rename one.')
    return named


def _name(key: Any) -> str:
    return ".".join(path(key))
