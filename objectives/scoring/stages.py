"""Taking an actor apart, at every call, into networks to run and heads to score.

`actor.get_dist` would draw earlier heads anew and so condition later ones on the wrong actions.
"""

import functools
from typing import Any

from tensordict import unravel_key, unravel_key_list
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)

from objectives._utils.internals import log_prob_keys, uncompiled
from objectives._utils.keys import Key, path, with_suffix
from objectives.scoring.draws import Draw, KnownDraw
from objectives.scoring.modules import PLAIN_MODULES, chained, keys_in, unchain
from objectives.scoring.opaque import OpaqueDraw


def stages_of(actor: Any) -> list[Any]:
    """The actor's networks and draws, in the order in which it runs them."""
    if type(actor) in PLAIN_MODULES:
        return [actor]
    if isinstance(actor, ProbabilisticTensorDictModule):
        return _draws(actor)
    get_dist = getattr(type(actor), "get_dist", ProbabilisticTensorDictSequential.get_dist)
    if isinstance(actor, TensorDictSequential) and get_dist is ProbabilisticTensorDictSequential.get_dist:
        stages = []
        for child in chained(actor):
            stages += stages_of(child)
        if has_draw(stages):
            return stages
    elif (bare := uncompiled(actor)) is not actor and has_draw(stages := stages_of(bare)):
        return stages
    elif hasattr(actor, "get_dist") and hasattr(actor, "dist_sample_keys"):
        actions = unravel_key_list(actor.dist_sample_keys)
        return [OpaqueDraw(*_stored_keys(actor, actions), [], keys_in(actor), actor)]
    return unchain(actor)


def has_draw(stages: list[Any]) -> bool:
    return any(isinstance(stage, Draw) for stage in reversed(stages))


def _draws(module: ProbabilisticTensorDictModule) -> list[Any]:
    make, options = module.distribution_class, module.distribution_kwargs
    if isinstance(make, functools.partial) and not make.args:
        options, make = {**make.keywords, **options}, make.func
    inputs, actions = module.in_keys, module.dist_sample_keys
    plain = type(module).get_dist is ProbabilisticTensorDictModule.get_dist
    if plain and make is CompositeDistribution:
        renamed, extra = _spelt(options.get("name_map")), _spelt(options.get("extra_kwargs"))
        listed, aggregated = log_prob_keys(module)
        named, joint = ({}, listed[0]) if aggregated else (dict(zip(actions, listed, strict=False)), None)
        draws = []
        for name, kind in options["distribution_map"].items():
            name = unravel_key(name)
            head = unravel_key(renamed[name]) if name in renamed else name
            stored = {head: named.get(head) or with_suffix(head, "_log_prob")}
            parameters: list[Key] = [path(inputs[0]) + path(name)]
            draws.append(KnownDraw(stored, joint, parameters, inputs, kind, extra.get(name, {}), {}))
        return draws
    if plain and len(actions) == 1:
        names = {key: path(name)[-1] for key, name in zip(inputs, module.dist_keys, strict=True)}
        return [KnownDraw(*_stored_keys(module, actions), inputs, inputs, make, options, names)]
    return [OpaqueDraw(*_stored_keys(module, actions), inputs, inputs, module)]


def _stored_keys(module: Any, actions: list[Key]) -> tuple[dict[Key, Key], Key | None]:
    """Where a collector running `module` leaves each head's log-prob, and their sum if it does."""
    listed, aggregated = log_prob_keys(module)
    summed = aggregated and len(listed) == 1 < len(actions)
    named = {} if summed else dict(zip(actions, listed, strict=False))
    stored = {key: named.get(key) or with_suffix(key, "_log_prob") for key in actions}
    return stored, listed[0] if summed else None


def _spelt(by_key: Any) -> dict[Key, Any]:
    return dict(zip(unravel_key_list(list(by_key)), by_key.values(), strict=True)) if by_key else {}
