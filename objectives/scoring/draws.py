"""The places where an actor draws actions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from objectives._utils.keys import Key, missing
from objectives.scoring.heads import Head, TanhNormalHead, closed_form
from objectives.scoring.workspace import Workspace

Prepare = Callable[[Tensor], Tensor]
NO_PARAMETERS = (
    "It holds a head's distribution parameters. An exact KL needs the ones that the collector stored; "
    'without them use a sampled estimator such as "k3".'
)


@dataclass
class Draw:
    """One place.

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
        return dict.fromkeys(self.log_prob_keys, made if form else Head(made))
