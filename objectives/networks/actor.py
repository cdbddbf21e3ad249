"""An actor that fits an environment's specs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase, unravel_key
from tensordict.nn import CompositeDistribution, TensorDictModuleBase, TensorDictSequential
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from objectives._utils.keys import with_suffix
from objectives.networks.body import Body, needs_body, output_of
from objectives.networks.encoders import Network
from objectives.networks.heads import NEVER, ChoiceHead, Head, NormalHead, make_head
from objectives.networks.inputs import inputs_of, refuse_taken
from objectives.networks.layers import make_trunk
from objectives.networks.masks import mask_keys
from objectives.networks.specs import Group, chosen_group, declared, group_of, key_in, one_decision


def make_actor(
    env: EnvBase,
    *,
    inputs: Sequence[NestedKey] | None = None,
    hidden: Sequence[int] = (64, 64),
    activation: str = "tanh",
    init_std: float = 1.0,
    tanh: bool = False,
    bf16: bool = False,
    network: Network = "auto",
    memory: str | None = None,
    group: Group = None,
) -> ProbabilisticActor:
    """Build an actor for any TorchRL `env`: an encoder, an MLP, and a head for each part of the action.

    A discrete head reads its part of ``action_mask``, or the mask that an `ActionMask` transform names, and
    never draws what that forbids. The agents of a group share the actor.

    Args:
        inputs: The parts of ``observation``, or the entries, that it reads. By default ``observation``.
            Without such an entry it reads all but the bookkeeping, such as ``step_count``.
        activation: That of the hidden layers: ``"tanh"``, ``"relu"`` or ``"elu"``.
        init_std: The first deviation of a continuous action, in units of half its range if it has one.
        tanh: Squash bounded actions with a tanh. Otherwise they are Gaussian, and the environment must
            clip them, as those of `objectives_envs` do.
        bf16: Run the hidden layers under bfloat16 autocast. The heads stay in float32.
        network: The encoder. ``"auto"`` gives each image a CNN, ``"cnn"`` every grid and ``"mlp"`` nothing.
            Or a function from one observation's spec to a module, which maps N observations to
            ``[N, features]``.
        memory: ``"lstm"`` or ``"gru"``, as wide as the first hidden layer. It reads ``is_init`` and
            ``recurrent_state``, and writes the latter under ``next``.
        group: Whose actor it is, if there are several groups of agents.

    Returns:
        A `ProbabilisticActor` on the environment's device, which writes the actions and their log-probs.

    Examples:
        >>> from objectives_envs import make_env
        >>> make_actor(make_env("golf")).dist_sample_keys
        [('action', 'club'), ('action', 'aim'), ('action', 'power')]
    """
    if not 0 < init_std < math.inf:
        raise ValueError(f"init_std must be above 0, but is {init_std}.")
    group = chosen_group(env, group)
    seen, body = inputs_of(env, group, inputs), None
    if memory is not None or needs_body(seen, network):
        body = Body(seen, network, into="features", bf16=bf16)
        if memory is not None:
            body.add_memory(env, memory, hidden[0])
    heads = {
        key: make_head(one_decision(spec, key, env), hidden[-1], tanh=tanh)
        for key, spec in env.full_action_spec.items(include_nested=True, leaves_only=True)
        if group_of(key, env) == group
    }
    for key, head in heads.items():
        if isinstance(head, NormalHead):
            nn.init.constant_(head.log_scale, math.log(init_std))
            if key in declared(env, "unclipped_actions", ()):
                head.bounds[0], head.bounds[1] = -math.inf, math.inf
    source, features = output_of(seen, body)
    trunk = make_trunk(features, hidden, activation, bf16)
    choices = {key: list(head.shape) for key, head in heads.items() if isinstance(head, ChoiceHead)}
    top = ActorNetwork(source, trunk, heads, mask_keys(env, group, choices), group)
    refuse_taken(
        env, [*top.out_keys, *(with_suffix(key, "_log_prob") for key in heads), *([source] if body else [])]
    )
    return _probabilistic(top if body is None else TensorDictSequential(body, top), top).to(env.device)


def _probabilistic(module: TensorDictModuleBase, network: "ActorNetwork") -> ProbabilisticActor:
    heads = dict(zip(network.action_keys, network.heads, strict=True))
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
    return ProbabilisticActor(
        module,
        in_keys=in_keys,
        out_keys=list(heads),
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def body_of(actor: ProbabilisticActor) -> Body | None:
    """Return the encoder and memory of an actor from `make_actor`, or None if it has neither."""
    return actor[0][0] if isinstance(actor[0], TensorDictSequential) else None


class ActorNetwork(TensorDictModuleBase):
    """Writes the arguments of each head's distribution."""

    heads: Any  # a ModuleList of heads

    def __init__(
        self,
        observation_key: NestedKey,
        trunk: nn.Module,
        heads: dict[NestedKey, Head],
        masks: Mapping[NestedKey, NestedKey],
        group: Group,
    ) -> None:
        super().__init__()
        self.mask_keys = dict(masks)  # by action
        self.trunk, self.heads, self.action_keys = trunk, nn.ModuleList(heads.values()), list(heads)
        # Each head of a composite has its arguments under its key. A lone head's go beside the observation.
        self.argument_keys = [
            {
                name: unravel_key(("params", key, name)) if len(heads) > 1 else key_in(group, name)
                for name in head.arguments
            }
            for key, head in heads.items()
        ]
        self.in_keys = [observation_key, *masks.values()]
        self.out_keys = [key for keys in self.argument_keys for key in keys.values()]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.write_arguments(tensordict.get(self.in_keys[0]), tensordict)
        return tensordict

    def write_arguments(self, features: Tensor, tensordict: TensorDictBase) -> list[dict[str, Tensor]]:
        """Run the hidden layers and the heads. Write each head's arguments, and also return them."""
        features, found = self.trunk(features), []
        for head, keys, action in zip(self.heads, self.argument_keys, self.action_keys, strict=True):
            found.append(arguments := head(features))
            if (mask := self.mask_keys.get(action)) is not None:
                arguments["logits"] = arguments["logits"].where(tensordict[mask].bool(), NEVER)
            for name, value in arguments.items():
                tensordict.set(keys[name], value)
        return found
