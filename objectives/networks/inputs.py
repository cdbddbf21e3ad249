"""Chooses the entries of an environment that a network reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from tensordict import unravel_key
from tensordict.utils import NestedKey
from torchrl.data import Composite, NonTensor, TensorSpec
from torchrl.envs import EnvBase

from objectives._utils.keys import path, show
from objectives.networks.masks import named_masks
from objectives.networks.specs import Group, key_in, one_decision

# What an environment, its transforms or a memory write beside the observation.
_BOOKKEEPING = {"action_mask", "mask_sample", "info", "is_success", "success", "is_init", "final"}
_BOOKKEEPING |= {"done", "terminated", "truncated", "step_count", "traj_count", "episode_return"}
_BOOKKEEPING |= {"episode_reward", "recurrent_state", "recurrent_state_h", "recurrent_state_c"}


@dataclass(frozen=True)
class Inputs:
    """What a network of `group` reads for one decision. `spec` describes what it reads under `key`."""

    group: Group
    key: tuple[str, ...]
    spec: TensorSpec

    @property
    def leaves(self) -> dict[NestedKey, TensorSpec]:
        """The spec of each tensor, by its full key."""
        if not isinstance(self.spec, Composite):
            return {unravel_key(self.key): self.spec}
        return {unravel_key((*self.key, name)): leaf for name, leaf in self.spec.items(True, True)}


def all_observed(env: EnvBase, group: Group) -> list[NestedKey]:
    """The keys, within the group, of all that the environment shows and that is no bookkeeping."""
    masks, found = named_masks(env).values(), list[NestedKey]()
    for name, spec in _shown(env, group).items():
        is_mask = key_in(group, name) in masks or (name == "mask" and spec.dtype is torch.bool)
        if not (is_mask or name in _BOOKKEEPING or isinstance(spec, NonTensor)):
            found.append((name,))
    return found


def refuse_taken(env: EnvBase, keys: Iterable[NestedKey]) -> None:
    """Refuse an environment that shows an entry under one of `keys`, which have another meaning."""
    shown = set(env.observation_spec.keys(True, True))
    for key in filter(shown.__contains__, keys):
        raise ValueError(
            f"The environment shows an entry {show(key)}, but training has its own use for that name. "
            "Give it another, as RenameTransform does."
        )


def inputs_of(env: EnvBase, group: Group, names: Sequence[NestedKey] | None = None) -> Inputs:
    """Find what `names` names. By default that is ``observation``, or `all_observed` if there is none.

    A tuple is a key within the group. A string names a part of ``observation`` if there is one of that name,
    and otherwise an entry. Dots lead into nested parts.
    """
    shown = _shown(env, group)
    if names is None:
        names = [("observation",)] if "observation" in shown else all_observed(env, group)
    keys = [path(key) for key in shown.keys(True)]
    parts = {".".join(key[1:]): key for key in keys if key[0] == "observation" and key[1:]}
    known = {key: key for key in keys} | {".".join(key): key for key in keys} | parts
    if isinstance(names, str) or not names or not known.keys() >= set(names):
        others = [name for (name,) in all_observed(env, group) if not parts or name != "observation"]
        raise ValueError(f"The inputs must be a list of some of {[*parts, *others]}, but are {names!r}.")
    chosen = [key for key in keys if key in {known[name] for name in names}]
    root: tuple[str, ...] = () if group is None else (group,)
    if len(chosen) == 1:
        spec, root = shown[chosen[0]], (*root, *chosen[0])
        return Inputs(group, root, one_decision(spec, key_in(group, chosen[0]), env).to("cpu"))
    skip = int(all(key[0] == "observation" and key[1:] for key in chosen))  # parts keep their own names
    specs = {key[skip:]: one_decision(shown[key], key_in(group, key), env).to("cpu") for key in chosen}
    return Inputs(group, (*root, *chosen[0][:skip]), Composite(specs))


def _shown(env: EnvBase, group: Group) -> Composite:
    return env.observation_spec if group is None else env.observation_spec[group]
