"""The policy as it meets the environment: raw observations in, actions out."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import ProbabilisticActor

from objectives._utils.keys import show
from objectives.networks.actor import ActorNetwork, body_of
from objectives.networks.body import Body
from objectives.recipes.ppo.normalize import per_part
from objectives.recipes.ppo.policy.exporting import export
from objectives_envs.base import Translator


class Acting(TensorDictModuleBase):
    """What `load_policy` returns: a TensorDict module, which can also `act` and `export` itself.

    It samples under a collector, and otherwise takes the likeliest action. Beside the actions it writes the
    arguments of their distributions and ``policy_version``, the number of updates behind its weights.
    """

    version: Tensor
    # Set by `load_policy`: the environment's own forms, and a batch of one of what it shows.
    translator: Translator | None = None
    example: TensorDictBase | None = None
    _remembered: dict[NestedKey, Tensor] | None = None

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("version", torch.zeros((), dtype=torch.long, device=device))

    def choose(self, tensordict: TensorDictBase, *, explore: bool) -> None:
        """Write the actions and the arguments of their distributions."""
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.choose(tensordict, explore=exploration_type() == ExplorationType.RANDOM)
        if self.translator is not None:
            self.translator.cast(tensordict)
        return tensordict.set("policy_version", self.version.expand(tensordict.batch_size).clone())

    @torch.no_grad()
    def act(
        self, observation: Any, info: Any = None, *, action_mask: Any = None, explore: bool = False
    ) -> Any:
        """Choose an action for an observation, both in the form that the environment itself uses.

        With PettingZoo, each argument and the result are dictionaries by agent. A policy with memory
        remembers its calls: `reset` it when an episode begins.

        Args:
            info: Needed if the action mask is there.
            action_mask: Needed if the mask comes from the environment's ``action_masks()``.
            explore: Sample, where otherwise the likeliest action is taken.
        """
        if self.translator is None:
            raise ValueError("This policy does not know its environment's spaces. Use load_policy.")
        entries = self.translator.encode(observation, info, action_mask).to(self.version.device)
        for key, entry in entries.items(True, True):
            if entry.is_floating_point() and (bad := ~entry.isfinite()).any():
                raise ValueError(f"{show(key)} holds {entry[bad][0].item()}. It must be finite.")
        self.choose(entries.update(self._remembered or {}), explore=explore)
        self._remembered = {key: entries["next", key] for key in self.state_keys}
        return self.translator.decode(entries)

    def reset(self) -> None:
        """Make `act` forget the episode so far."""
        self._remembered = None

    def export(self) -> torch.export.ExportedProgram:
        """Export the policy as a program that needs only torch, and gives the likeliest actions of a batch.

        It maps a dictionary of tensors to another, by the entries' names joined with dots.
        """
        if self.example is None:
            raise ValueError("This policy does not know its environment's spaces. Use load_policy.")
        return export(self, self.example)

    @property
    def state_keys(self) -> list[NestedKey]:
        """The keys of the recurrent states."""
        return [body.memory.state_key for body in self.modules() if isinstance(body, Body) and body.memory]


class Policy(Acting):
    """Acts with the weights of an actor from `make_actor`, several times faster than the actor itself.

    Log-probs are left to be computed from the stored arguments, for a whole rollout at once.
    """

    def __init__(self, actor: ProbabilisticActor, normalizer: nn.Module | None) -> None:
        super().__init__(next(actor.parameters()).device)
        body = body_of(actor)
        self.network: ActorNetwork = actor[0] if body is None else actor[0][-1]
        self.normalizer = normalizer
        self.body = body
        self.in_keys = actor[0].in_keys
        remembered = [] if body is None else body.out_keys[1:]
        self.out_keys = [*self.network.out_keys, *self.network.action_keys, *remembered, "policy_version"]

    def choose(self, tensordict: TensorDictBase, *, explore: bool) -> None:
        network, body, normalizer = self.network, self.body, self.normalizer
        if body is None:
            features = tensordict.get(self.in_keys[0])
            features = features if normalizer is None else normalizer(features)
        else:
            leaves = [tensordict[key] for key in body.observation_keys]
            if normalizer is not None:
                leaves = [part(leaf) for part, leaf in zip(per_part(normalizer), leaves, strict=True)]
            features = body.features(leaves, tensordict)
        written = network.write_arguments(features, tensordict)
        for head, arguments, key in zip(network.heads, written, network.action_keys, strict=True):
            tensordict.set(key, head.act(arguments, explore=explore))


class Team(Acting):
    """A policy for each group of agents."""

    def __init__(self, members: Sequence[Policy]) -> None:
        super().__init__(members[0].version.device)
        self.members: Any = nn.ModuleList(members)
        self.in_keys = [key for member in members for key in member.in_keys]
        self.out_keys = list(dict.fromkeys(key for member in members for key in member.out_keys))

    def choose(self, tensordict: TensorDictBase, *, explore: bool) -> None:
        for member in self.members:
            member.choose(tensordict, explore=explore)
