"""Taking an actor apart, at every call, into networks to run and heads to score.

`actor.get_dist` would draw earlier heads anew and so condition later ones on the wrong actions.
"""

import functools
from typing import Any

from tensordict import unravel_key
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import nn

from objectives._utils.internals import log_prob_keys, uncompiled
from objectives._utils.keys import Key, join, path, with_suffix
from objectives.scoring.draws import Draw, KnownDraw
from objectives.scoring.modules import chained, is_plain, keys_in, unchain
from objectives.scoring.opaque import OpaqueDraw


def stages_of(actor: Any) -> list[nn.Module | Draw]:
    """The actor's networks and draws, in the order in which it runs them."""
    if is_plain(actor):
        return [actor]
    bare = uncompiled(actor)
    if isinstance(bare, ProbabilisticTensorDictModule):
        return list(_draws(bare))
    get_dist = getattr(type(bare), "get_dist", ProbabilisticTensorDictSequential.get_dist)
    if isinstance(bare, TensorDictSequential) and get_dist is ProbabilisticTensorDictSequential.get_dist:
        stages = [stage for child in chained(bare) for stage in stages_of(child)]
        if any(isinstance(stage, Draw) for stage in stages):
            return stages
    elif hasattr(bare, "get_dist") and hasattr(bare, "dist_sample_keys"):
        return [OpaqueDraw(*_stored_keys(bare, _keys(bare.dist_sample_keys)), [], keys_in(bare), bare)]
    return list(unchain(actor))


def _draws(module: ProbabilisticTensorDictModule) -> list[Draw]:
    make, options = module.distribution_class, module.distribution_kwargs
    if isinstance(make, functools.partial) and not make.args:
        options, make = {**make.keywords, **options}, make.func
    inputs, actions = module.in_keys, module.dist_sample_keys
    plain = type(module).get_dist is ProbabilisticTensorDictModule.get_dist
    if plain and make is CompositeDistribution:
        classes, renamed, extra = (
            {unravel_key(name): value for name, value in (options.get(option) or {}).items()}
            for option in ("distribution_map", "name_map", "extra_kwargs")
        )
        heads = {name: unravel_key(renamed.get(name, name)) for name in classes}
        stored, joint = _stored_keys(module, list(heads.values()), composite=True)
        return [
            KnownDraw(
                {head: stored[head]},
                joint,
                [join(inputs[0], name)],
                inputs,
                classes[name],
                extra.get(name, {}),
                {},
            )
            for name, head in heads.items()
        ]
    if plain and len(actions) == 1:
        names = {key: path(name)[-1] for key, name in zip(inputs, module.dist_keys, strict=True)}
        return [KnownDraw(*_stored_keys(module, actions), inputs, inputs, make, options, names)]
    return [OpaqueDraw(*_stored_keys(module, actions), inputs, inputs, module)]


def _stored_keys(
    module: Any, actions: list[Key], composite: bool = False
) -> tuple[dict[Key, Key], Key | None]:
    """Where a collector running `module` leaves each head's log-prob, and their sum if it does."""
    listed, aggregated = log_prob_keys(module)
    summed = aggregated and len(listed) == 1 and (composite or len(actions) > 1)
    named = {} if summed else dict(zip(_keys(module.dist_sample_keys), _keys(listed), strict=False))
    stored = {action: named.get(action) or with_suffix(action, "_log_prob") for action in actions}
    return stored, unravel_key(listed[0]) if summed else None


def _keys(keys: Any) -> list[Key]:
    return [unravel_key(key) for key in keys]
