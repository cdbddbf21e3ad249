"""An actor and a critic that fit an environment's specs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import CompositeDistribution, TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from objectives.recipes.ppo.heads import Head, linear, make_head


def has_agents(env: EnvBase) -> bool:
    """Whether the environment's entries are under the group ``agents``."""
    return "agents" in env.observation_spec


def agent_key(env: EnvBase, name: str) -> NestedKey:
    """Where an entry that each agent has is found."""
    return ("agents", name) if has_agents(env) else name


def make_actor(
    env: EnvBase, *, hidden: Sequence[int] = (64, 64), tanh: bool = False, bf16: bool = False
) -> ProbabilisticActor:
    """A tanh MLP on ``observation``, with a head for each leaf of the action spec. Agents share it.

    Args:
        tanh: Squash bounded actions with a tanh. Otherwise they are Gaussian, and the environment must
            clip them, as those of `objectives_envs` do.
        bf16: Run the hidden layers under bfloat16 autocast. The heads stay in float32.

    >>> from objectives_envs import make_env
    >>> make_actor(make_env("golf")).dist_sample_keys
    [('action', 'club'), ('action', 'aim'), ('action', 'power')]
    """
    observation = agent_key(env, "observation")
    *decisions, features = env.observation_spec[observation].shape
    heads = {
        key: make_head(spec[(0,) * len(decisions)] if decisions else spec, hidden[-1], tanh=tanh)
        for key, spec in env.full_action_spec.items(include_nested=True, leaves_only=True)
    }
    network = ActorNetwork(observation, _trunk(features, hidden, bf16), heads)
    if len(heads) == 1:
        (head,) = heads.values()
        in_keys = dict(zip(head.arguments, network.out_keys, strict=True))
        distribution, options = head.distribution, head.options
    else:
        in_keys = {"params": "params"}
        distribution = CompositeDistribution
        options = {
            "distribution_map": {key: head.distribution for key, head in heads.items()},
            "extra_kwargs": {key: head.options for key, head in heads.items()},
        }
    actor = ProbabilisticActor(
        network,
        in_keys=in_keys,
        out_keys=list(heads),
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )
    return actor.to(env.device)


def make_critic(
    env: EnvBase, *, hidden: Sequence[int] = (64, 64), central: bool = False, bf16: bool = False
) -> TensorDictModuleBase:
    """A tanh MLP from ``observation`` to ``state_value``, which is per agent where there are agents.

    Args:
        central: Show the critic all agents' observations, as MAPPO does.
        bf16: As for `make_actor`.
    """
    if central and not has_agents(env):
        raise ValueError(
            'A central critic needs an environment with the group "agents", such as vmas:balance.'
        )
    return _Critic(env, hidden, central=central, bf16=bf16).to(env.device)


class _Trunk(nn.ModuleList):
    def __init__(self, features: int, hidden: Sequence[int]) -> None:
        sizes = itertools.pairwise((features, *hidden))
        super().__init__(linear(inputs, outputs, gain=math.sqrt(2)) for inputs, outputs in sizes)

    def forward(self, features: Tensor) -> Tensor:
        for layer in self:
            features = layer(features).tanh()
        return features


class _AutocastTrunk(_Trunk):
    """Autocast lives here so that acting, rescoring and the loss cannot disagree about it."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(features).float()


def _trunk(features: int, hidden: Sequence[int], bf16: bool) -> _Trunk:
    return (_AutocastTrunk if bf16 else _Trunk)(features, hidden)


class ActorNetwork(TensorDictModuleBase):
    """Writes the arguments of each head's distribution."""

    heads: Any  # a ModuleList of heads

    def __init__(self, observation_key: NestedKey, trunk: nn.Module, heads: dict[NestedKey, Head]) -> None:
        super().__init__()
        self.trunk, self.heads, self.action_keys = trunk, nn.ModuleList(heads.values()), list(heads)
        # Each head of a composite has its arguments under its key. A lone head's go beside the observation.
        group = () if isinstance(observation_key, str) else observation_key[:-1]
        self.argument_keys = [
            {
                name: unravel_key(("params", key, name) if len(heads) > 1 else (*group, name))
                for name in head.arguments
            }
            for key, head in heads.items()
        ]
        self.in_keys = [observation_key]
        self.out_keys = [key for keys in self.argument_keys for key in keys.values()]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        features = self.trunk(tensordict.get(self.in_keys[0]))
        for head, keys in zip(self.heads, self.argument_keys, strict=True):
            for name, value in head(features).items():
                tensordict.set(keys[name], value)
        return tensordict


class _Critic(TensorDictModuleBase):
    def __init__(self, env: EnvBase, hidden: Sequence[int], *, central: bool, bf16: bool) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [agent_key(env, "observation")], [agent_key(env, "state_value")]
        shape = env.observation_spec[self.in_keys[0]].shape
        values = shape[-2] if central else 1
        self.trunk = _trunk(values * shape[-1], hidden, bf16)
        self.layer = linear(hidden[-1], values, gain=1.0)
        self.central = central

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        observation = tensordict.get(self.in_keys[0])
        value = self.layer(self.trunk(observation.flatten(-2) if self.central else observation))
        return tensordict.set(self.out_keys[0], value.unsqueeze(-1) if self.central else value)
