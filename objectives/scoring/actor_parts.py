"""Takes an actor apart, at every call, into networks to run and draws to score.

`actor.get_dist` would draw earlier heads anew, and so condition later ones on the wrong actions.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensordict import unravel_key, unravel_key_list
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import Tensor
from torch.distributions import Normal
from torchrl.data import Bounded
from torchrl.modules import IndependentNormal, TanhNormal

from objectives._utils.internals import log_prob_keys, uncompiled
from objectives._utils.keys import Key, leaf_keys, missing, overlap, path, show_all, with_suffix
from objectives.scoring.heads import Head, TanhNormalHead, closed_form, head_of, without_defaults
from objectives.scoring.modules import PLAIN_MODULES, chained, keys_in, keys_out, unchain
from objectives.scoring.recurrent import restarting
from objectives.scoring.workspace import Workspace

Prepare = Callable[[Tensor], Tensor]
NO_PARAMETERS = (
    "It holds a head's distribution parameters. An exact KL needs the ones that the collector stored. "
    'An Objective can use a sampled estimator such as "k3" instead.'
)


@dataclass
class Draw:
    """A place where an actor draws actions.

    Attributes:
        log_prob_keys: For each action key, where the collector stored its log-prob.
        joint_key: Where it stored their sum, under `composite_lp_aggregate`.
        parameter_keys: What the distribution is built from.
        in_keys: What its module reads.
    """

    log_prob_keys: dict[Key, Key]
    joint_key: Key | None
    parameter_keys: list[Key]
    in_keys: list[Key]

    @property
    def out_keys(self) -> list[Key]:
        return list(self.log_prob_keys)

    @property
    def may_squash(self) -> bool:
        """Whether a head may be a `TanhNormal`. A function that builds the distribution may build any."""
        kind = getattr(self, "distribution_class", None)
        return not isinstance(kind, type) or issubclass(kind, TanhNormal)

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        raise NotImplementedError

    def parameters(self, space: Workspace) -> dict[Key, Any]:
        found = {}
        for key in self.parameter_keys:
            leaves = space.leaves(key)
            if not leaves:
                raise missing([key], space.tensordict(), NO_PARAMETERS)
            found.update(leaves)
        return found


@dataclass
class KnownDraw(Draw):
    """One head whose distribution class is known, so that it can be built alone.

    Without `argument_names`, its parameters lie under its one parameter key, by their own names.
    """

    distribution_class: Callable[..., Any]
    options: Mapping[str, Any]
    argument_names: dict[Key, str]

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        # What the networks wrote is enough for most closed forms. Only a mask or bounds may be stored apart.
        names, arguments = self.argument_names, {}
        parent = None if names else self.parameter_keys[0]
        for key, entry in space.written.items():
            if key[:-1] == parent or key in names:
                arguments[key[-1] if parent else names[key]] = prepare(entry)
        form = closed_form(self.distribution_class, arguments, self.options)
        if form is None or form is TanhNormalHead or len(arguments) < len(names):
            found = self.parameters(space)
            arguments = {names.get(key) or key[-1]: prepare(entry) for key, entry in found.items()}
            form = closed_form(self.distribution_class, arguments, self.options)
        made = (form or self.distribution_class)(**arguments, **self.options)
        return dict.fromkeys(self.log_prob_keys, made if form else head_of(made))


@dataclass
class OpaqueDraw(Draw):
    """Calls `module.get_dist`, and keeps what that writes for the critic and the terms."""

    module: Any

    def heads(self, space: Workspace, prepare: Prepare) -> dict[Key, Head]:
        if space.valid.mask is not None and not self.parameter_keys:  # it runs its networks itself
            space.make_finite(self.in_keys or leaf_keys(space.view.batch))
        entries = space.tensordict()
        for key, entry in self.parameters(space).items():
            entries.set(key, prepare(entry))
        before = dict(entries.items(True, True))
        with restarting(self.module, entries, space.view, space.valid):
            distribution = self.module.get_dist(entries)
        written = [key for key, entry in entries.items(True, True) if before.get(key) is not entry]
        space.adopt(entries, written)
        parts = distribution.dists if isinstance(distribution, CompositeDistribution) else None
        if parts is None:
            return dict.fromkeys(self.log_prob_keys, head_of(distribution))
        if set(parts) != set(self.log_prob_keys):
            raise ValueError(
                f"The actor's distribution has the heads {show_all(parts)}, but its actions are said to be "
                f"{show_all(self.log_prob_keys)}. Name them all: loss.set_keys(action=[...])."
            )
        return {key: head_of(parts[key]) for key in self.log_prob_keys}


def may_write(stages: list[Any], keys: list[Key]) -> bool:
    """Whether an actor's stages may write one of `keys`. A `get_dist` of its own may write anything."""
    written = [name for stage in stages for name in keys_out(stage)]
    unknown = any(isinstance(stage, OpaqueDraw) for stage in stages)
    return unknown or any(overlap(key, name) for key in keys for name in written)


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
    if vars(module).get("safe"):
        _check_not_projected(module, [make, *options.get("distribution_map", {}).values()])
    plain = type(module).get_dist is ProbabilisticTensorDictModule.get_dist
    if plain and make is CompositeDistribution:
        renamed, extra = _by_plain_key(options.get("name_map")), _by_plain_key(options.get("extra_kwargs"))
        listed, aggregated = log_prob_keys(module)
        named, joint = ({}, listed[0]) if aggregated else (dict(zip(actions, listed, strict=False)), None)
        draws = []
        for name, kind in options["distribution_map"].items():
            name = unravel_key(name)
            head = unravel_key(renamed[name]) if name in renamed else name
            stored = {head: named.get(head) or with_suffix(head, "_log_prob")}
            parameters: list[Key] = [path(inputs[0]) + path(name)]
            own = without_defaults(kind, extra.get(name, {}))
            draws.append(KnownDraw(stored, joint, parameters, inputs, kind, own, {}))
        return draws
    if plain and len(actions) == 1:
        names = {key: path(name)[-1] for key, name in zip(inputs, module.dist_keys, strict=True)}
        options = without_defaults(make, options)
        return [KnownDraw(*_stored_keys(module, actions), inputs, inputs, make, options, names)]
    return [OpaqueDraw(*_stored_keys(module, actions), inputs, inputs, module)]


def _check_not_projected(module: Any, kinds: list[Any]) -> None:
    specs = module.spec.values(True, True)
    if any(kind in (Normal, IndependentNormal) for kind in kinds) and any(
        isinstance(s, Bounded) for s in specs
    ):
        raise ValueError(
            "With safe=True the actor clips a normal action to its spec, but stores the log-prob from "
            "before the clip. Use safe=False and let the environment clip a copy, or use TanhNormal."
        )


def _stored_keys(module: Any, actions: list[Key]) -> tuple[dict[Key, Key], Key | None]:
    """Where a collector running `module` leaves each head's log-prob, and their sum if it does."""
    listed, aggregated = log_prob_keys(module)
    summed = aggregated and len(listed) == 1 < len(actions)
    named = {} if summed else dict(zip(actions, listed, strict=False))
    stored = {key: named.get(key) or with_suffix(key, "_log_prob") for key in actions}
    return stored, listed[0] if summed else None


def _by_plain_key(by_key: Any) -> dict[Key, Any]:
    return dict(zip(unravel_key_list(list(by_key)), by_key.values(), strict=True)) if by_key else {}
