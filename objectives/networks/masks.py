"""Finds the entries of an environment that say which actions are allowed."""

import torch
from tensordict import unravel_key
from tensordict.utils import NestedKey
from torchrl.envs import ActionMask, EnvBase, ParallelEnv, SerialEnv

from objectives._utils.keys import path, show
from objectives.networks.specs import Group, declared, group_of, key_in, one_decision

Shapes = dict[NestedKey, list[int]]


def named_masks(env: EnvBase) -> dict[NestedKey, NestedKey]:
    """By the key of an action, that of the mask which an `ActionMask` transform gives it."""
    pairs = [part.in_keys for part in _parts_of(env) if isinstance(part, ActionMask)]
    return {unravel_key(action): unravel_key(mask) for action, mask in pairs}


def mask_keys(env: EnvBase, group: Group, choices: Shapes) -> dict[NestedKey, NestedKey]:
    """Find the masks of a group's discrete actions, given the shape of each one's options."""
    shown = {key: spec for key, spec in env.observation_spec.items(True, True) if group_of(key, env) == group}
    flags = {key: list(one_decision(x, key, env).shape) for key, x in shown.items() if x.dtype is torch.bool}
    found = {action: mask for action, mask in named_masks(env).items() if action in choices}
    parts = [key for key in shown if path(key)[bool(group)] == "action_mask" and key not in found.values()]
    # Under so plain a name there is an action mask only if it has a flag for each option.
    if not parts and [flags.get(plain := key_in(group, "mask"))] == list(choices.values()):
        parts = [plain]
    for mask in parts if choices else ():
        mirrored = unravel_key(tuple("action" if name == "action_mask" else name for name in path(mask)))
        found.setdefault(next(iter(choices)) if len(choices) == len(parts) == 1 else mirrored, mask)
    for action, mask in found.items():
        if action not in choices:
            raise ValueError(
                f"Nothing says which of {list(choices)} the mask {show(mask)} is for. Give it a part under "
                "each action's name, or name the action in an ActionMask on the whole environment."
            )
        if (shape := list(one_decision(env.observation_spec[mask], mask, env).shape)) != choices[action]:
            raise ValueError(
                f"The mask {show(mask)} has the shape {shape}, but {show(action)} needs {choices[action]}."
            )
    if any(isinstance(part, SerialEnv | ParallelEnv) for part in _parts_of(env)):
        _refuse_unclaimed(flags, [shape for action, shape in choices.items() if action not in found])
    return found


def _refuse_unclaimed(flags: Shapes, unmasked: list[list[int]]) -> None:
    """TorchRL's batches hide the transforms of their copies."""
    for key, shape in flags.items():
        if shape in unmasked:
            raise ValueError(
                f"{show(key)} has a flag for each option of an action. If it is a mask, name it "
                '"action_mask", or put ActionMask on the whole batch. Otherwise make it floating point.'
            )


def _parts_of(env: EnvBase) -> list[torch.nn.Module]:
    return [*env.modules(), *declared(env, "original", env).modules()]
