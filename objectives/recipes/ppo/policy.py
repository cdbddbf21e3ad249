"""The policy as it meets the environment: raw observations in, actions out."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import ProbabilisticActor

from objectives.recipes.ppo.networks import ActorNetwork
from objectives.recipes.ppo.normalize import Normalizer


class Policy(TensorDictModuleBase):
    """Acts with the weights of an actor from `make_actor`, several times faster than the actor itself.

    It samples under a collector, and otherwise takes the likeliest action. Beside the actions it writes the
    arguments of their distributions and ``policy_version``, the number of updates behind its weights.
    Log-probs are left to be computed from those arguments, for a whole rollout at once.
    """

    version: Tensor

    def __init__(self, actor: ProbabilisticActor, normalizer: Normalizer | None) -> None:
        super().__init__()
        self.network: ActorNetwork = actor[0]
        self.normalizer = normalizer
        self.register_buffer(
            "version", torch.zeros((), dtype=torch.long, device=next(actor.parameters()).device)
        )
        self.in_keys = self.network.in_keys
        self.out_keys = [*self.network.out_keys, *self.network.action_keys, "policy_version"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        network, explore = self.network, exploration_type() == ExplorationType.RANDOM
        observation = tensordict.get(self.in_keys[0])
        features = network.trunk(observation if self.normalizer is None else self.normalizer(observation))
        for head, keys, action_key in zip(
            network.heads, network.argument_keys, network.action_keys, strict=True
        ):
            arguments = head(features)
            for name, value in arguments.items():
                tensordict.set(keys[name], value)
            tensordict.set(action_key, head.act(arguments, explore=explore))
        return tensordict.set("policy_version", self.version.expand(tensordict.batch_size).clone())
