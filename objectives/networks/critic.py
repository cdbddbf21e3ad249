"""A critic that fits an environment's specs."""

import math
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
from objectives.networks.inputs import Inputs, inputs_of, refuse_taken
from objectives.networks.layers import linear, make_trunk
from objectives.networks.specs import Group, agents_in, chosen_group, groups_of, has_agents, has_state, key_in


def make_critic(
    env: EnvBase,
    *,
    inputs: Sequence[NestedKey] | None = None,
    hidden: Sequence[int] = (64, 64),
    activation: str = "tanh",
    central: bool = False,
    bf16: bool = False,
    actor: ProbabilisticActor | None = None,
    group: Group = None,
) -> TensorDictModuleBase:
    """Build a critic for any TorchRL `env`: an encoder and an MLP. With agents, it gives each a value.

    Args:
        inputs: As for `make_actor`. It may see more than the actor does.
        central: Show the critic the environment's ``state``, or else all agents' observations, as MAPPO does.
        activation: As for `make_actor`.
        bf16: As for `make_actor`.
        actor: One from `make_actor`, whose memory the critic shares, and its encoder if both read the same.
            Otherwise the critic has its own encoder, and no memory.
        group: As for `make_actor`.

    Returns:
        A TensorDict module on the environment's device, which writes ``state_value``, of shape ``[..., 1]``.

    Examples:
        >>> from objectives.networks import make_actor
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
    shared = None if actor is None else body_of(actor)
    sources, features, bodies = [], 0, []
    for seen in critic_inputs(env, group, inputs, central=central):
        body = shared if shared is not None and shared.observation_keys == list(seen.leaves) else None
        if body is None and needs_body(seen, "auto"):
            body = Body(seen, "auto", into="critic_features", bf16=bf16)
        source, width = output_of(seen, body)
        bodies += [] if body is None else [body]
        sources.append(source)
        features += width * (math.prod(agents_in(env, seen.group)) if central else 1)
    values = math.prod(agents_in(env, group)) if central else 1
    if shared is not None and shared.memory is not None and shared not in bodies:
        bodies.append(shared)
        sources.append(shared.out_keys[0])
        features += shared.width * values
    layers = make_trunk(features, hidden, activation, bf16), linear(hidden[-1], values, gain=1.0)
    critic = CriticNetwork(sources, key_in(group, "state_value"), *layers, central=central)
    refuse_taken(env, [*critic.out_keys, *(body.out_keys[0] for body in bodies)])
    bodies.sort(key=lambda body: body is not shared)  # the loss runs a common beginning only once
    return (TensorDictSequential(*bodies, critic) if bodies else critic).to(env.device)


def critic_inputs(
    env: EnvBase, group: Group, names: Sequence[NestedKey] | None, *, central: bool
) -> list[Inputs]:
    """Find what a critic reads. A central one reads the team's state, unless it is given `names`."""
    if central and names is None and has_state(env):
        return [inputs_of(env, None, [("state",)])]
    return [inputs_of(env, each, names) for each in (groups_of(env) if central else [group])]


class CriticNetwork(TensorDictModuleBase):
    """Writes the value. A central critic joins all its inputs, and gives all agents' values at once."""

    def __init__(
        self, sources: list[NestedKey], into: NestedKey, trunk: nn.Module, layer: nn.Module, *, central: bool
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = sources, [into]
        self.trunk, self.layer, self.central = trunk, layer, central

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        seen = [tensordict.get(key) for key in self.in_keys]
        if self.central:  # the state is at the root, and has no dimension of agents
            seen = [
                x if isinstance(key, str) else x.flatten(-2)
                for key, x in zip(self.in_keys, seen, strict=True)
            ]
        value = self.layer(self.trunk(seen[0] if len(seen) == 1 else torch.cat(seen, -1)))
        return tensordict.set(self.out_keys[0], value.unsqueeze(-1) if self.central else value)
