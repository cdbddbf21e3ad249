"""The policy that acted, built again from the distribution parameters that the collector stored."""

from collections.abc import Callable

import torch
from torch import Tensor

from objectives._utils.keys import Key, show, show_all
from objectives._utils.numerics import add_up
from objectives.functional.kl import k3
from objectives.scoring.actor_parts import NO_PARAMETERS, Draw
from objectives.scoring.heads import Head, TanhNormalHead
from objectives.scoring.stored_actions import ScoredHead
from objectives.scoring.workspace import Workspace


def exact_kl(draws: list[Draw], heads: list[ScoredHead], live: Workspace) -> Tensor:
    """KL(old ‖ live), summed over the heads."""
    if not _are_stored_apart(draws):
        keys = [key for draw in draws for key in draw.parameter_keys]
        raise ValueError(
            'estimator="exact" needs every head to store its distribution parameters under keys of its '
            f'own, but the actor\'s are {show_all(keys)}. Rename them, or use "k3".'
        )
    with torch.enable_grad():  # so that a weight among a distribution's options shows
        old = _stored_heads(draws, live)
        old_log_probs = [old[head.key].log_prob(head.action) for head in heads]
    parts = []
    for head, old_log_prob in zip(heads, old_log_probs, strict=True):
        check_is_old(head.key, old_log_prob)
        exact = head.head.kl_from(old[head.key])
        if exact is None:  # the old policy drew the stored action
            parts.append(k3(head.per_decision(head.log_prob) - head.per_decision(old_log_prob)))
        else:
            parts.append(head.per_decision(exact))
    return add_up(parts)


def check_is_old(key: Key, old_log_prob: Tensor) -> None:
    """A distribution that is built from stored parameters alone has no gradient."""
    if old_log_prob.requires_grad:
        raise ValueError(
            f"The distribution of {show(key)} depends on a weight that no network writes into the batch, "
            "such as a deviation in distribution_kwargs. Its old value is lost, and an exact KL needs it. "
            "Let the network write it, as AddStateIndependentNormalScale does. "
            'An Objective can use a sampled estimator such as "k3" instead.'
        )


def at_stored_actions(stored: Tensor, heads: list[ScoredHead], draws: list[Draw], live: Workspace) -> Tensor:
    """The old log-prob of `heads`, with the collector's `stored` one replaced where a tanh saturated."""
    if not any(isinstance(head.head, TanhNormalHead) for head in heads) or not _are_stored_apart(draws):
        return stored
    old = heads_if_stored([draw for draw in draws if any(head.draw is draw for head in heads)], live)
    if old is None:
        return stored
    return unrounded(stored, [(old[head.key], head.action, head.per_decision) for head in heads])


def heads_if_stored(draws: list[Draw], live: Workspace) -> dict[Key, Head] | None:
    """The old heads, or `None` if the batch lacks one of their parameters."""
    if not _are_stored_apart(draws) or not all(live.leaves(key) for d in draws for key in d.parameter_keys):
        return None
    is_stored = all(live.view.find(key) is not None for draw in draws for key in draw.parameters(live))
    return _stored_heads(draws, live) if is_stored else None


def unrounded(stored: Tensor, old: list[tuple[Head, Tensor, Callable[[Tensor], Tensor]]]) -> Tensor:
    """Takes the old heads' log-prob of the stored actions, wherever rounding explains its gap to `stored`.

    A collector scores the draw before the tanh. Near a bound the action no longer tells what that draw was,
    so the live policy can only be scored at the action. The ratio needs both at the same point.

    Args:
        stored: The collector's log-prob, summed over these heads.
        old: Each old head, with its stored action and the function that sums its features.
    """
    with torch.no_grad():
        again = add_up([total(head.log_prob(action)) for head, action, total in old]).to(stored.dtype)
        errors = [total(head.rounding_error(x)) for head, x, total in old if isinstance(head, TanhNormalHead)]
        gap = (again - stored).abs()
        return torch.where((gap > 1e-5) & (gap < add_up(errors)), again, stored)


def fresh_parameters(draws: list[Draw], live: Workspace) -> dict[Key, Tensor]:
    """The live values of those parameters that the batch holds."""
    found = {key: entry for draw in draws for key, entry in draw.parameters(live).items()}
    return {key: entry for key, entry in found.items() if live.view.find(key) is not None}


def _are_stored_apart(draws: list[Draw]) -> bool:
    keys = [key for draw in draws for key in draw.parameter_keys]
    return len(set(keys)) == len(keys) and all(draw.parameter_keys for draw in draws)


def _stored_heads(draws: list[Draw], live: Workspace) -> dict[Key, Head]:
    """Padding may hold a scale of 0, so the live parameters stand in at the excluded decisions."""
    space, heads = Workspace(live.view, live.valid), {}
    for draw in draws:
        for key, now in draw.parameters(live).items():
            then = live.view.tensor(key, NO_PARAMETERS).detach()
            if live.valid.mask is not None and then.shape == now.shape:
                then = torch.where(live.mask_for(key, then, live.valid), then, now.detach().to(then.dtype))
            space.set(key, then)
        heads.update(draw.heads(space, live.valid.guard))
    return heads
