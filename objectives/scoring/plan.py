"""Taking a probabilistic actor apart into networks to run and heads to score.

`actor.get_dist` would draw earlier heads anew and so condition later ones on the wrong actions.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import unravel_key
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
    set_composite_lp_aggregate,
)
from torch import Tensor, nn

from objectives._utils.keys import Key, join, missing, path, with_suffix
from objectives.scoring.heads import Head, closed_form
from objectives.scoring.modules import chained, keys_out, unchain
from objectives.scoring.workspace import Workspace

Prepare = Callable[[Tensor], Tensor]
_NO_PARAMETERS = (
    "It holds a head's distribution parameters. An exact KL needs the ones that the collector stored; "
    'without them use a sampled estimator such as "k3".'
)


@dataclass(frozen=True)
class Draw:
    """A place where the actor draws actions.

    Attributes:
        log_prob_keys: For each action key, where the collector stored its log-prob.
        joint_key: Where it stored their sum, under `composite_lp_aggregate`.
        parameter_keys: What the distribution is built from.
    """

    log_prob_keys: dict[Key, Key]
    joint_key: Key | None
    parameter_keys: list[Key]

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        raise NotImplementedError

    def parameters(self, space: Workspace) -> dict[Key, Any]:
        found = {}
        for key in self.parameter_keys:
            leaves = space.leaves(key)
            if not leaves:
                raise missing([key], space.tensordict(), _NO_PARAMETERS)
            found.update(leaves)
        return found


@dataclass(frozen=True)
class _KnownDraw(Draw):
    """One head whose distribution class is known, so that it can be built alone."""

    distribution_class: Callable[..., Any]
    options: Mapping[str, Any]
    argument_names: dict[Key, str]

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        arguments = {
            self.argument_names.get(key, path(key)[-1]): prepare(entry)
            for key, entry in self.parameters(space).items()
        }
        form = closed_form(self.distribution_class, arguments, self.options)
        made = (form or self.distribution_class)(**arguments, **self.options)
        return dict.fromkeys(self.log_prob_keys, made if form else Head(made))


@dataclass(frozen=True)
class _ClosedDraw(_KnownDraw):
    """The same where the closed form and each of its parameters are known beforehand."""

    form: Callable[..., Head]

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        arguments = dict(self.options)
        for key, name in self.argument_names.items():
            entry = space.get(key)
            if entry is None:
                raise missing([key], space.tensordict(), _NO_PARAMETERS)
            arguments[name] = prepare(entry)
        return dict.fromkeys(self.log_prob_keys, self.form(**arguments))


@dataclass(frozen=True)
class _OpaqueDraw(Draw):
    """A module that builds its distribution in a way of its own."""

    module: Any

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        entries = space.tensordict()
        for key, entry in self.parameters(space).items():
            entries.set(key, prepare(entry))
        distribution = self.module.get_dist(entries)
        if isinstance(distribution, CompositeDistribution):
            return {key: Head(distribution.dists[key]) for key in self.log_prob_keys}
        return dict.fromkeys(self.log_prob_keys, Head(distribution))


def plan(actor: Any, written: Sequence[Key] = ()) -> list[nn.Module | Draw]:
    """The actor's networks and draws, in the order in which it runs them."""
    if isinstance(actor, ProbabilisticTensorDictModule):
        return list(_draws(actor, written))
    get_dist = getattr(type(actor), "get_dist", ProbabilisticTensorDictSequential.get_dist)
    if isinstance(actor, TensorDictSequential) and get_dist is ProbabilisticTensorDictSequential.get_dist:
        stages = [stage for child in chained(actor) for stage in plan(child, written or keys_out(actor))]
        if any(isinstance(stage, Draw) for stage in stages):
            return stages
    elif hasattr(actor, "get_dist") and hasattr(actor, "dist_sample_keys"):
        return [_OpaqueDraw(*_stored_keys(actor, _keys(actor.dist_sample_keys)), [], actor)]
    return list(unchain(actor))


def _draws(module: ProbabilisticTensorDictModule, written: Sequence[Key]) -> list[Draw]:
    make, options = module.distribution_class, module.distribution_kwargs
    if isinstance(make, functools.partial) and not make.args:
        options, make = {**make.keywords, **options}, make.func
    inputs, actions = _keys(module.in_keys), _keys(module.dist_sample_keys)
    plain = type(module).get_dist is ProbabilisticTensorDictModule.get_dist
    if plain and make is CompositeDistribution:
        return _composite_draws(module, inputs[0], options, written)
    if plain and len(actions) == 1:
        names = {key: path(name)[-1] for key, name in zip(inputs, module.dist_keys, strict=True)}
        return [_one_head(_stored_keys(module, actions), inputs, make, options, names)]
    return [_OpaqueDraw(*_stored_keys(module, actions), inputs, module)]


def _composite_draws(
    module: nn.Module, parameters: Key, options: Mapping[str, Any], written: Sequence[Key]
) -> list[Draw]:
    classes, renamed, extra = (
        {unravel_key(name): value for name, value in (options.get(option) or {}).items()}
        for option in ("distribution_map", "name_map", "extra_kwargs")
    )
    actions = {name: unravel_key(renamed.get(name, name)) for name in classes}
    stored, joint = _stored_keys(module, list(actions.values()), composite=True)
    draws = []
    for name, action in actions.items():
        parent = join(parameters, name)
        names = {key: path(key)[-1] for key in written if path(key)[:-1] == parent}
        draws.append(
            _one_head(({action: stored[action]}, joint), [parent], classes[name], extra.get(name, {}), names)
        )
    return draws


def _one_head(
    stored: tuple[dict[Key, Key], Key | None],
    inputs: list[Key],
    kind: Any,
    options: Mapping[str, Any],
    names: dict[Key, str],
) -> Draw:
    form = closed_form(kind, names.values(), options)
    if form is None:
        return _KnownDraw(*stored, inputs, kind, options, names)
    return _ClosedDraw(*stored, inputs, kind, options, names, form)


def _stored_keys(
    module: Any, actions: list[Key], composite: bool = False
) -> tuple[dict[Key, Key], Key | None]:
    """Where a collector running `module` leaves each head's log-prob, and their sum if it does."""
    stored = {action: with_suffix(action, "_log_prob") for action in actions}
    # The property only answers under the setting that the module was built with.
    for aggregated in (False, True):
        with set_composite_lp_aggregate(aggregated), contextlib.suppress(RuntimeError, AttributeError):
            listed = _keys(module.log_prob_keys)
            if aggregated and (composite or len(actions) > 1):
                return stored, listed[0]
            named = dict(zip(_keys(module.dist_sample_keys), listed, strict=True))
            return {action: named.get(action, key) for action, key in stored.items()}, None
    return stored, None


def _keys(keys: Any) -> list[Key]:
    return [unravel_key(key) for key in keys]
