"""What a checkpoint holds of a model: the trained weights, and hashes of those that are loaded again."""

import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from objectives.recipes.run import RunError


class TrainedWeights:
    """A network's state without its frozen weights, which are loaded again from ``--model``."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        named = network.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in named if not weight.requires_grad}

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the frozen weights too: the run chooses its number of threads by the size of all."""
        return self._network.parameters()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: v for name, v in self._network.state_dict().items() if name not in self._frozen}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        missing, unexpected = self._network.load_state_dict(state, strict=False)
        if wrong := [*unexpected, *(name for name in missing if name not in self._frozen)]:
            raise RuntimeError(f"only one of them has {wrong[0]}")


class Fingerprints:
    """Hashes of the weights that a run began with. Loading a checkpoint refuses weights that differ."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}
        self._needed: dict[str, str] = {}

    def add(self, option: str, name: str, hashes: Mapping[str, str], *, needed: bool) -> None:
        """Record the weights that `option` names. If they are not `needed`, they may change for now."""
        for part, found in hashes.items():
            self._hashes[key := f"{option} {part}"] = found
            if needed:
                self._needed[key] = f"the {part} weights of {option} {name}"

    def state_dict(self) -> dict[str, str]:
        return dict(self._hashes)

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        for key, saved in state.items():
            if key in self._needed and saved != self._hashes[key]:
                raise RunError(
                    f"{self._needed[key]} are not those that the run began with. "
                    "Put the earlier ones back, or start a new run."
                )
        self._hashes.update(state)


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Hash the weights in bfloat16, so that the result does not depend on the dtype they were loaded in."""
    found = hashlib.sha256()
    for name in sorted(weights):
        found.update(
            weights[name].detach().to("cpu", torch.bfloat16).flatten().view(torch.uint8).numpy().data
        )
    return found.hexdigest()
