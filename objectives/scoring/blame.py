"""Why a network failed."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from objectives._utils.keys import missing, show
from objectives.scoring.modules import keys_in, state_keys


def likely_cause(module: nn.Module, entries: TensorDictBase) -> Exception | None:
    """Name the input that made a network fail, where that is plain to see."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    optional = [key for part in module.modules() for key in getattr(part, "optional_in_keys", ())]
    for key in (key for key in keys_in(module) if key not in optional):
        entry = entries.get(key, None)
        if entry is None and key not in state_keys(module):  # a missing state means zeros
            return missing([key], entries, "A network reads it: keep it in the batch, or correct in_keys.")
        if not isinstance(entry, Tensor) or not weights:
            continue
        if all(entry.device != weight.device for weight in weights):
            return ValueError(
                f"{show(key)} is on {entry.device}, but the network that reads it is on {weights[0].device}. "
                "Move the batch with batch.to(device)."
            )
        autocast = torch.is_autocast_enabled(entry.device.type) and entry.dtype is not torch.float64
        if entry.is_floating_point() and not autocast and all(entry.dtype != w.dtype for w in weights):
            return ValueError(
                f"{show(key)} has dtype {entry.dtype}, but the network that reads it has {weights[0].dtype}. "
                "Cast one of them; TorchRL's DoubleToFloat transform does so for an environment."
            )
    return None
