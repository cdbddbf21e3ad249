"""The distributions that the collector stored."""

from torch import Tensor

from objectives._utils.keys import Key, show_all
from objectives._utils.numerics import add_up
from objectives.functional.kl import k3
from objectives.scoring.draws import NO_PARAMETERS, Draw
from objectives.scoring.heads import Head
from objectives.scoring.scores import ScoredHead
from objectives.scoring.workspace import Workspace


def exact_kl(draws: list[Draw], heads: list[ScoredHead], live: Workspace) -> Tensor:
    """KL(old ‖ live), summed over the heads."""
    keys = [key for draw in draws for key in draw.parameter_keys]
    if len(set(keys)) < len(keys) or not all(draw.parameter_keys for draw in draws):
        raise ValueError(
            'estimator="exact" needs every head to store its distribution parameters under keys of its '
            f'own, but the actor\'s are {show_all(keys)}. Rename them, or use "k3".'
        )
    old, space = {}, Workspace(live.view, live.valid)
    for draw in draws:
        for key in draw.parameters(live):
            live.view.tensor(key, NO_PARAMETERS)
        old.update(draw.heads(space, lambda entry: space.valid.guard(entry.detach())))
    return add_up([_kl(old[head.key], head) for head in heads])


def fresh_parameters(draws: list[Draw], live: Workspace) -> dict[Key, Tensor]:
    """The live values of those parameters that the batch holds."""
    found = {key: entry for draw in draws for key, entry in draw.parameters(live).items()}
    return {key: entry for key, entry in found.items() if live.view.find(key) is not None}


def _kl(old: Head, live: ScoredHead) -> Tensor:
    """The closed form, or else k3 at the stored action, which `old` drew."""
    exact = live.head.kl_from(old)
    if exact is not None:
        return live.per_decision(exact)
    return k3(live.per_decision(live.log_prob) - live.per_decision(old.log_prob(live.action)))
