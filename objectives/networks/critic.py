"""A critic that fits an environment's specs."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from tensordict.utils import NestedKey
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from objectives.networks.actor import body_of
from objectives.networks.body import Body, needs_body, output_of
from objectives.networks.layers import linear, make_trunk
from objectives.networks.specs import (
    Group,
    chosen_group,
    group_of,
    groups_of,
    has_agents,
    has_state,
    key_in,
)


def make_critic(
    env: EnvBase,
    *,
    hidden: Sequence[int] = (64, 64),
    central: bool = False,
    bf16: bool = False,
    actor: ProbabilisticActor | None = None,
    group: Group = None,
) -> TensorDictModuleBase:
    """Build a critic for `env`: an encoder and a tanh MLP. With agents, it gives a value for each agent.

    Args:
        central: Show the critic the environment's ``state``, or else all agents' observations, as MAPPO does.
        bf16: As for `make_actor`.
        actor: One from `make_actor`, whose encoder and memory the critic shares. Otherwise it has its own
            encoder, and no memory.
        group: As for `make_actor`.

    Returns:
        A TensorDict module on the environment's device, which writes ``state_value``, of shape ``[..., 1]``.

    >>> from objectives_envs import make_env
    >>> env = make_env("golf")
    >>> make_critic(env, actor=make_actor(env, memory="gru")).in_keys
    ['observation', 'recurrent_state', 'is_init']
    """
    if central and not has_agents(env):
        raise ValueError(
            'A central critic needs an environment with the group "agents", such as vmas:balance.'
        )
    group = chosen_group(env, group)
    own, shared = key_in(group, "observation"), None if actor is None else body_of(actor)
    keys = [key_in(each, "observation") for each in groups_of(env)] if central else [own]
    if central and has_state(env):
        keys = ["state"] if shared is None or shared.memory is None else ["state", own]
    bodies: list[Body] = []
    sources, features = [], 0
    for key in keys:
        body = shared if key == own else None
        if body is None and needs_body(env, key, "auto"):
            body = Body(env, key, "auto", into="critic_features", bf16=bf16)
        source, width = output_of(env, key, body)
        bodies += [] if body is None else [body]
        sources.append(source)
        features += width * (_count(env, group_of(key, env)) if central else 1)
    layers = (
        make_trunk(features, hidden, bf16),
        linear(hidden[-1], _count(env, group) if central else 1, gain=1.0),
    )
    critic = CriticNetwork(sources, key_in(group, "state_value"), *layers, central=central)
    bodies.sort(key=lambda body: body is not shared)  # the loss runs a common beginning only once
    return (TensorDictSequential(*bodies, critic) if bodies else critic).to(env.device)


def _count(env: EnvBase, group: Group) -> int:
    return 1 if group is None else env.observation_spec[key_in(group, "observation")].shape[env.ndim]


class CriticNetwork(TensorDictModuleBase):
    """Writes the value. A central critic joins all its inputs, and gives all agents' values at once."""

    def __init__(
        self, sources: list[NestedKey], into: NestedKey, trunk: nn.Module, layer: nn.Module, *, central: bool
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = sources, [into]
        self.trunk, self.layer, self.central = trunk, layer, central

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.central:
            return tensordict.set(self.out_keys[0], self.layer(self.trunk(tensordict.get(self.in_keys[0]))))
        # The state is at the root, and has no dimension of agents.
        seen = [tensordict.get(key).flatten(-1 if isinstance(key, str) else -2) for key in self.in_keys]
        value = self.layer(self.trunk(seen[0] if len(seen) == 1 else torch.cat(seen, -1)))
        return tensordict.set(self.out_keys[0], value.unsqueeze(-1))
