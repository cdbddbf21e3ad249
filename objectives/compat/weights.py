"""A functional loss keeps the parameters apart from the networks, and lends them for each call."""

import contextlib
from typing import Any

from tensordict import TensorDict
from torch import nn

NETWORKS = ("actor_network", "critic_network")


def lent(weights: Any, network: nn.Module) -> contextlib.AbstractContextManager:
    if weights is None:
        return contextlib.nullcontext()
    return weights.to_module(network, preserve_module_state=False)


def of_critic(loss: Any) -> contextlib.AbstractContextManager:
    """Under `separate_losses`, those that the actor has too are constants; TorchRL's only if functional."""
    weights, critic = loss.critic_network_params, loss.critic_network
    if loss.separate_losses and weights is None:
        shared = set(loss.actor_network.parameters())
        weights = TensorDict.from_module(critic).apply(lambda x: x.detach() if x in shared else x)
    return lent(weights, critic)


def follow(loss: Any, seen: dict[str, list]) -> bool:
    """Take the parameters anew from a network whose parts were replaced, and say whether one was.

    Else the old part's weights would be lent to the new one. `seen` holds the parts of the last time.
    """
    now = {name: _parts(loss, name) for name in NETWORKS if loss.functional}
    changed = [name for name, parts in seen.items() if not _same(parts, now[name])]
    if "actor_network" in changed and loss.delay_actor:
        raise ValueError(
            "The actor's modules were replaced, but under delay_actor=True the loss and its updater hold a "
            "delayed copy of the old ones. Build both again."
        )
    if changed or not seen:
        seen.update(now)  # first, since the conversion asks for the loss's parameters and so comes back here
    for name in changed:
        _take(loss, name)
    return bool(changed)


def repoint(estimator: nn.Module | None, old: nn.Module | None, new: nn.Module | None) -> None:
    """Give a value estimator the network that replaces one of its own."""
    for name in ("value_network", "actor_network"):
        if estimator is not None and old is not None and getattr(estimator, name, None) is old:
            if name in vars(estimator):  # kept out of its state_dict
                vars(estimator)[name] = new
            else:
                setattr(estimator, name, new)


def _parts(loss: Any, name: str) -> list[Any]:
    network = getattr(loss, name)
    return [] if network is None else [*network.modules(), *network.parameters(), *_apart(loss, name)]


def _apart(loss: Any, name: str) -> list[nn.Parameter]:
    """The parameters that this network must not train."""
    return list(loss.actor_network.parameters()) if name == "critic_network" and loss.separate_losses else []


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))


def _take(loss: Any, name: str) -> None:
    if getattr(loss, name) is None:
        setattr(loss, f"{name}_params", None)
    else:
        vars(loss).pop(f"target_{name}_params", None)  # None, where the loss was built without the network
        loss.convert_to_functional(getattr(loss, name), name, compare_against=_apart(loss, name))
