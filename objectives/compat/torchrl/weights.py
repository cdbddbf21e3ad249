"""Keep the parameters of a functional loss in step with its networks.

TorchRL's functional losses hold the parameters separately, and put them into the networks for each call.
"""

import contextlib
from typing import Any

from tensordict import TensorDict
from torch import nn

from objectives._utils.internals import children, own_parameters

NETWORKS = ("actor_network", "critic_network")


def swapped_in(weights: Any, network: nn.Module) -> contextlib.AbstractContextManager:
    """Return a context in which `network` uses `weights`, or its own weights if those are `None`."""
    if weights is None:
        return contextlib.nullcontext()
    return weights.to_module(network, preserve_module_state=False)


def critic_weights(loss: Any) -> contextlib.AbstractContextManager:
    """Return a context in which the critic uses the loss's weights.

    With `separate_losses`, the weights that it shares with the actor are detached. TorchRL does this only
    for a functional loss.
    """
    weights, critic = loss.critic_network_params if loss.functional else None, loss.critic_network
    if loss.separate_losses and weights is None:
        shared = set(loss.actor_network.parameters())
        weights = TensorDict.from_module(critic).apply(lambda x: x.detach() if x in shared else x)
    return swapped_in(weights, critic)


def refresh_parameters(loss: Any, known: dict[str, list]) -> bool:
    """Collect the parameters again from each network in which a module was replaced.

    Otherwise the old module's weights would be put into the new one. `known` holds each network's modules
    and parameters from the last call. Returns whether anything was replaced.
    """
    if not loss.functional:
        return False
    now = {name: _parts(loss, name) for name in NETWORKS}
    changed = [name for name, parts in known.items() if not _same(parts, now[name])]
    if "actor_network" in changed and loss.delay_actor:
        raise ValueError(
            "The actor's modules were replaced, but under delay_actor=True the loss and its updater hold a "
            "delayed copy of the old ones. Build both again."
        )
    if changed or not known:
        known.update(now)  # first, because converting a network calls this function again
    for name in changed:
        _make_functional(loss, name)
    return bool(changed)


def replace_in_estimator(estimator: nn.Module | None, old: nn.Module | None, new: nn.Module | None) -> None:
    """Make a value estimator use the network `new` wherever it used `old`."""
    for name in ("value_network", "actor_network"):
        if estimator is not None and old is not None and getattr(estimator, name, None) is old:
            if name in vars(estimator):  # kept out of its state_dict
                vars(estimator)[name] = new
            else:
                setattr(estimator, name, new)


def _parts(loss: Any, name: str) -> list[Any]:
    """List a network's modules and parameters. `modules()` and `parameters()` also name them, slowly."""
    parts = [getattr(loss, name)]
    for part in parts:
        if isinstance(part, nn.Module):
            parts += [*children(part).values(), *own_parameters(part).values()]
    return parts + _frozen_for(loss, name)


def _frozen_for(loss: Any, name: str) -> list[nn.Parameter]:
    """Return the parameters that this network's loss must not train."""
    return list(loss.actor_network.parameters()) if name == "critic_network" and loss.separate_losses else []


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))


def _make_functional(loss: Any, name: str) -> None:
    if getattr(loss, name) is None:
        setattr(loss, f"{name}_params", None)
    else:
        vars(loss).pop(f"target_{name}_params", None)  # None, where the loss was built without the network
        loss.convert_to_functional(getattr(loss, name), name, compare_against=_frozen_for(loss, name))
