"""Putting a checkpoint back into a run's parts, under options that may have been edited since."""

import filecmp
import json
import os
import re
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torchrl.checkpoint import GlobalRNGState

from objectives import KL
from objectives._utils.devices import random_states, set_random_states
from objectives.recipes.run.config import RunConfig
from objectives.recipes.run.errors import RunError, first_line

# Those of `resume`, which are never why a checkpoint does not fit.
_ARGUMENTS = ("out", "steps", "frames", "threads", "device")


class Stateful(Protocol):
    """Whatever a checkpoint holds: a module, an optimiser, or an object of one's own."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class RandomState(GlobalRNGState):
    """The global generators. Those of devices that this process does not have are passed over.

    The stream of `device` goes on at any other device of its kind.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")
        self._own = f"own_{self._device.type}"

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), self._own: random_states([self._device]).get(self._device)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        present = super().state_dict()
        # TorchRL lists the states of all GPUs, of which there may be fewer now.
        fitting = {
            name: saved for name in present if len(saved := state_dict.get(name, ())) == len(present[name])
        }
        super().load_state_dict(present | fitting)
        if (own := state_dict.get(self._own)) is not None:
            set_random_states({self._device: own})


def edited_options(config: RunConfig, before: Mapping[str, Any]) -> list[str]:
    """The options that differ from a checkpoint's. One that cannot change in a run is refused."""
    now = config.to_json()
    edited = [name for name in now if name in before and now[name] != before[name] and name not in _ARGUMENTS]
    for name in edited:
        if name in config.fixed and not _is_same_elsewhere(before[name], now[name]):
            raise RunError(
                f'"{name}" cannot change during a run: it was {json.dumps(before[name])}, and is now '
                f"{json.dumps(now[name])}. Undo that edit of config.json, or start a new run."
            )
    return edited


def restore(parts: Mapping[str, Stateful], saved: Mapping[str, Any], edited: list[str]) -> None:
    """Load each part. `edited` names the options that differ from the checkpoint's.

    A learning rate and a KL coefficient are both options and state. Where the option was edited, it wins.
    """
    for name, part in parts.items():
        if name not in saved and isinstance(part, KL):  # a penalty that was off until now
            continue
        groups = part.param_groups if isinstance(part, torch.optim.Optimizer) else []
        rates = [group["lr"] for group in groups]
        modules = part.modules() if isinstance(part, torch.nn.Module) and "kl_coef" in edited else []
        coefs = [(kl, kl.coef.clone()) for kl in modules if isinstance(kl, KL)]
        try:
            part.load_state_dict(saved[name])
        except (KeyError, RuntimeError, ValueError) as error:
            what = "the edit of " + ", ".join(f'"{option}"' for option in edited) if edited else "any edit"
            raise RunError(
                f"the checkpoint's {name} does not fit config.json ({first_line(error)}). Undo {what} there."
            ) from error
        for group, rate in zip(getattr(part, "param_groups", []), rates, strict=False):
            if "lr" in edited:
                group["lr"] = rate
            elif isinstance(rate, torch.Tensor):  # a captured graph reads that very tensor
                group["lr"] = rate.fill_(float(group["lr"]))
        for kl, coef in coefs:
            kl.coef.copy_(coef)


def _is_same_elsewhere(before: object, now: object) -> bool:
    """Whether a path has moved, or ``file.py:function`` is now in a copy of that file."""
    (old, *then), (new, *name) = (re.split(r"(?<=\.py):", str(option)) for option in (before, now))
    if now is None or not os.path.isabs(old):
        return False
    return not os.path.exists(old) or (then == name and os.path.isfile(new) and filecmp.cmp(old, new, False))
