"""What an actor and its critic share: the observation's encoder, and the memory."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, TensorDictPrimer

from objectives.networks.encoders import Network, make_encoder
from objectives.networks.inputs import Inputs
from objectives.networks.memory import Memory
from objectives.networks.specs import agents_in, declared, key_in


def needs_body(inputs: Inputs, network: Network) -> bool:
    """Whether the observation needs an encoder. A plain vector goes straight into the hidden layers."""
    spec = inputs.spec
    is_vector = not isinstance(spec, Composite) and spec.ndim == 1 and spec.dtype is torch.get_default_dtype()
    return not is_vector or network not in ("auto", "mlp")


class Body(TensorDictModuleBase):
    """Encodes `inputs`, and writes a vector of `width` numbers under `out_keys[0]`."""

    def __init__(self, inputs: Inputs, network: Network, *, into: str, bf16: bool) -> None:
        super().__init__()
        leaves, self._group = inputs.leaves, inputs.group
        self.observation_keys, self._shapes = list(leaves), [leaf.shape for leaf in leaves.values()]
        self.encoder, self.width = make_encoder(inputs.spec, network)
        self.memory: Memory | None = None
        self.in_keys, self.out_keys = list(leaves), [key_in(self._group, into)]
        self._bf16 = bf16

    def add_memory(self, env: EnvBase, kind: str, width: int) -> None:
        """Put a recurrent layer behind the encoder."""
        carried = declared(env, "carries_recurrent_state", False)
        self.memory = Memory(kind, self.width, width, self._group, starts_alone=carried)
        self.width += width
        self.in_keys = [*self.in_keys, self.memory.state_key, self.memory.init_key]
        self.out_keys = [*self.out_keys, self.memory.next_key]
        self._state_shape = (*agents_in(env, self._group), self.memory.size)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """TorchRL calls this to make its own environments pass the memory's state to the next step."""
        states = {} if self.memory is None else {self.memory.state_key: Unbounded(self._state_shape)}
        return TensorDictPrimer(states, expand_specs=True)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        leaves = [tensordict.get(key) for key in self.observation_keys]
        return tensordict.set(self.out_keys[0], self.features(leaves, tensordict))

    def features(self, leaves: Sequence[Tensor], tensordict: TensorDictBase) -> Tensor:
        """Encode the observation's tensors. Only the memory reads and writes `tensordict`."""
        decisions = leaves[0].shape[: leaves[0].ndim - len(self._shapes[0])]
        rows = [leaf.reshape(-1, *shape) for leaf, shape in zip(leaves, self._shapes, strict=True)]
        if self._bf16:
            with torch.autocast(rows[0].device.type, torch.bfloat16, cache_enabled=False):
                encoded = self.encoder(rows).float()
        else:
            encoded = self.encoder(rows)
        encoded = encoded.reshape(*decisions, encoded.shape[-1])
        return encoded if self.memory is None else self.memory(encoded, tensordict)


def output_of(inputs: Inputs, body: Body | None) -> tuple[Any, int]:
    """Return the key and the width of what goes into the hidden layers."""
    return (*inputs.leaves, inputs.spec.shape[-1]) if body is None else (body.out_keys[0], body.width)
