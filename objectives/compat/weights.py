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
    changed = False
    for name in NETWORKS if loss.functional else ():
        network, before = getattr(loss, name), seen.get(name)
        parts = [] if network is None else [*network.modules(), *network.parameters()]
        if name == "critic_network":
            parts.append(bool(loss.separate_losses))
        if before is not None and (len(parts) != len(before) or any(map(_differ, parts, before))):
            _take(loss, name, network)
            changed = True
        if before is None or changed:
            seen[name] = parts
    return changed


def repoint(estimator: nn.Module | None, old: nn.Module | None, new: nn.Module | None) -> None:
    """Give a value estimator the network that replaces one of its own."""
    for name in ("value_network", "actor_network"):
        if estimator is not None and old is not None and getattr(estimator, name, None) is old:
            if name in vars(estimator):  # kept out of its state_dict
                vars(estimator)[name] = new
            else:
                setattr(estimator, name, new)


def _differ(a: Any, b: Any) -> bool:
    return a is not b


def _take(loss: Any, name: str, network: nn.Module | None) -> None:
    if name == "actor_network" and loss.delay_actor:
        raise ValueError(
            "The actor's modules were replaced, but under delay_actor=True the loss and its updater hold a "
            "delayed copy of the old ones. Build both again."
        )
    if network is None:
        setattr(loss, f"{name}_params", None)
        return
    apart = name == "critic_network" and loss.separate_losses
    shared = list(loss.actor_network.parameters()) if apart else None
    vars(loss).pop(f"target_{name}_params", None)
    seen = vars(loss).pop(
        "_seen"
    )  # the conversion asks for the loss's parameters, which would come back here
    loss.convert_to_functional(network, name, compare_against=shared)
    vars(loss)["_seen"] = seen
