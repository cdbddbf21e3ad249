"""A recurrent layer, with TorchRL's entries and its two modes.

TorchRL's `LSTMModule` needs time to be the last dimension, which for agents it is not. It also cuts a batch
at the episodes' ends, and an update whose shapes depend on the data cannot be traced.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from objectives.networks.specs import Group, key_in

_CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}


class Memory(nn.Module):
    """Adds the output of a cell of `width` to the features. An LSTM's two states lie side by side.

    Step by step it forgets where ``is_init`` is true, and stores the state that it starts from. Under
    ``set_recurrent_mode(True)`` it runs along the last batch dimension, and takes the stored state at the
    first step and where ``is_init`` is true.

    Attributes:
        starts_alone: Whether an absent state is an empty one. If not, the environment would not hand it on.
    """

    def __init__(self, kind: str, features: int, width: int, group: Group, *, starts_alone: bool) -> None:
        super().__init__()
        if kind not in _CELLS:
            raise ValueError(f'memory must be "lstm", "gru" or None, but is {kind!r}.')
        self.cell, self.starts_alone = _CELLS[kind](features, width), starts_alone
        self.size = 2 * width if kind == "lstm" else width
        self.state_key, self.init_key = key_in(group, "recurrent_state"), key_in(group, "is_init")
        self.next_key = key_in("next", self.state_key)

    @property
    def recurrent_mode(self) -> bool:
        """Whether it runs along time now. A loss then marks in ``is_init`` where sequences begin."""
        return bool(recurrent_mode())

    def forward(self, features: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Reads the state and ``is_init`` from `tensordict`, and writes the next state into it."""
        stored, is_init = tensordict.get(self.state_key, None), tensordict.get(self.init_key, None)
        if stored is None:
            # Only the environments that write "episode_return" pass the state on by themselves.
            is_foreign = "done" in tensordict and "episode_return" not in tensordict
            if recurrent_mode() or is_foreign or not self.starts_alone:
                raise KeyError(
                    f"The memory needs its {self.state_key}. Keep it in the batch, and give a TorchRL "
                    "environment the transforms InitTracker() and get_primers_from_module(actor)."
                )
            stored = features.new_zeros(*features.shape[:-1], self.size)
        if recurrent_mode():
            state = self._along(features, stored, tensordict[self.init_key], tensordict.ndim - 1)
        else:
            if is_init is None:
                tensordict.set(self.init_key, is_init := torch.zeros_like(stored[..., :1], dtype=torch.bool))
            tensordict.set(self.state_key, stored := stored.masked_fill(is_init, 0))
            state = self._step(features, stored)
        tensordict.set(self.next_key, state)
        return torch.cat([features, state[..., : self.cell.hidden_size]], -1)

    def _along(self, features: Tensor, stored: Tensor, is_init: Tensor, time: int) -> Tensor:
        states: list[Tensor] = []
        for now, own, fresh in zip(*(x.unbind(time) for x in (features, stored, is_init)), strict=True):
            states.append(self._step(now, torch.where(fresh, own, states[-1]) if states else own))
        return torch.stack(states, time)

    def _step(self, features: Tensor, state: Tensor) -> Tensor:
        rows, flat = features.reshape(-1, self.cell.input_size), state.reshape(-1, self.size)
        if isinstance(self.cell, nn.LSTMCell):
            return torch.cat(self.cell(rows, flat.chunk(2, -1)), -1).reshape(state.shape)
        return self.cell(rows, flat).reshape(state.shape)
