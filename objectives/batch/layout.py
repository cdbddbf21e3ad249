"""Layouts: frozen records of where things are in a batch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, as_key, join, missing, path, show, under_next
from objectives._utils.numerics import same_but_for_ones

Keys = Key | list[Key]

_DEFAULT: Any = "<default>"
_IF_PRESENT: dict[str, Key] = {
    "mask": ("collector", "mask"),
    "weight": "priority_weight",
    "traj_ids": ("collector", "traj_ids"),
}
_LISTS = ("mask", "action", "old_log_prob")
_TORCHRL_NAMES = {"value": "state_value", "sample_log_prob": "old_log_prob", "priority_weight": "weight"}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What all layouts share. Each field is the key of an entry; nested keys are tuples.

    `mask` and `weight` are read if they are there, required once you name them, and off when `None`.

    Attributes:
        mask: False on padding and invalid samples, which are absent from everything. A list of keys is
            combined with AND. Default: `("collector", "mask")`.
        weight: Multiplies the terms, not the denominators. Default: `"priority_weight"`.
        log_prob: The live log-prob, when the actor writes one or there is no actor.
        entropy: The live entropy, likewise.
        old_log_prob: The log-prob under the policy that the update starts from.
        ref_log_prob: The log-prob under a fixed reference policy.
        generation_log_prob: The log-prob that the sampler saw.
    """

    mask: Keys | None = _DEFAULT
    weight: Key | None = _DEFAULT
    log_prob: Key = "log_prob"
    entropy: Key = "entropy"
    old_log_prob: Keys | None = None
    ref_log_prob: Key = "ref_log_prob"
    generation_log_prob: Key = "generation_log_prob"
    advantage: Key = "advantage"
    state_value: Key = "state_value"
    value_target: Key = "value_target"
    reward: Key = ("next", "reward")
    group_id: Key = "group_id"
    reward_baseline: Key = "reward_baseline"
    # The default keys that nobody named, and that a batch may therefore lack.
    _if_present: tuple[Key, ...] = field(default=(), repr=False)

    _decision: ClassVar[str]

    def __post_init__(self) -> None:
        for entry in dataclasses.fields(self):
            name, value = entry.name, getattr(self, entry.name)
            if name in ("_if_present", "head_masks"):
                continue
            if value == _DEFAULT:
                value = _IF_PRESENT[name]
                object.__setattr__(self, "_if_present", (*self._if_present, value))
            elif isinstance(value, list) and name in _LISTS:
                value = [as_key(name, key) for key in value]
            elif value is not None or not (entry.default is None or name in _IF_PRESENT):
                value = as_key(name, value)
            object.__setattr__(self, name, value)

    def _shape(self, batch: TensorDictBase) -> torch.Size:
        """The shape of the batch's decisions."""
        raise NotImplementedError

    def _places(self, key: Key) -> tuple[Key, ...]:
        """Where an entry may be, best first. Modules write to the first."""
        return (key,)

    def _mask_keys(self) -> list[Key]:
        if self.mask in self._if_present:
            return [_IF_PRESENT["mask"], "shifted_valid"]  # TorchRL's GAE(shifted=True) writes the second
        return as_list(self.mask)

    def _old_keys(self) -> list[Key]:
        """Where the old log-probs are, when no distribution names keys of its own."""
        return as_list(self.old_log_prob) or ["old_log_prob"]

    def _with_keys(self, **keys: Keys | None) -> Self:
        """A copy with other keys, named and understood as by TorchRL's `set_keys`."""
        defaults: dict[str, Any] = {
            entry.name: entry.default for entry in dataclasses.fields(self) if entry.repr
        }
        changes: dict[str, Any] = {}
        for given, key in keys.items():
            name = _TORCHRL_NAMES.get(given, given)
            if name not in defaults and name in ("action", "done", "terminated"):
                continue  # PPOTrainer sets these on any loss
            if name not in defaults:
                raise ValueError(f"set_keys got {given}=, which is not a key. Use {', '.join(defaults)}.")
            if (key is None and name not in _IF_PRESENT) or (name, key) == ("action", "action"):
                key = defaults[name]
            elif name in ("reward", "done", "terminated"):
                key = under_next(as_key(name, key))
            changes[name] = key
        named = [_IF_PRESENT[name] for name in changes if name in _IF_PRESENT]
        unnamed = tuple(key for key in self._if_present if key not in named)
        return dataclasses.replace(self, _if_present=unnamed, **changes)


@dataclass(frozen=True, kw_only=True)
class Steps(Layout):
    """One decision per step: a batch of size `[*B]` holds `[*B]` decisions. The keys are TorchRL's.

    Attributes:
        action: The stored action, or a list in the order of the actor's heads. Default: the actor's keys.
        old_log_prob: One key for the joint log-prob, or a list with one per head. Default: the actor's
            keys, or `"old_log_prob"` when the actor has no distribution.
        traj_ids: Advantages stop where it changes. Optional like `mask`; default
            `("collector", "traj_ids")`.
        head_masks: `{action key: flag key}`. A head is left out of the steps where its flag is false.
    """

    action: Keys | None = None
    done: Key = ("next", "done")
    terminated: Key = ("next", "terminated")
    traj_ids: Key | None = _DEFAULT
    head_masks: Mapping[Key, Key] | None = field(default=None, hash=False)

    _decision: ClassVar[str] = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_masks is None:
            return
        if not isinstance(self.head_masks, Mapping):
            raise ValueError(f"head_masks must be {{action key: flag key}}, got {self.head_masks!r}.")
        flags = {as_key("head_masks", head): as_key("head_masks", on) for head, on in self.head_masks.items()}
        object.__setattr__(self, "head_masks", flags)

    def _shape(self, batch: TensorDictBase) -> torch.Size:
        return batch.batch_size


@dataclass(frozen=True)
class Agents(Steps):
    """One decision per agent and step: a batch of size `[*B]` holds `[*B, N]` decisions.

    Each key is looked up under the group first, so `("next", "reward")` finds
    `("next", "agents", "reward")`. An entry at the root with one value per step is shared by the team.
    """

    group: Key = "agents"

    _decision: ClassVar[str] = "agent and step"

    def _shape(self, batch: TensorDictBase) -> torch.Size:
        group = batch.get(self.group, None)
        if not isinstance(group, TensorDictBase):
            raise missing([self.group], batch, "Name the agents' sub-TensorDict with Agents(group=...).")
        for entry in [group] if group.ndim > batch.ndim else group.values(True, True):
            if entry.ndim > batch.ndim:
                return entry.shape[: batch.ndim + 1]
        raise ValueError(
            f"{show(self.group)} has no agent dimension after the batch size {list(batch.shape)}. "
            "Give it the batch size [*B, N]."
        )

    def _places(self, key: Key) -> tuple[Key, ...]:
        names = path(key)
        step = names[:1] if names[0] == "next" else ()
        inside = names[len(step) :]
        if inside[: len(path(self.group))] == path(self.group):
            return (key,)
        return (join(step, self.group, inside), key)


@dataclass(frozen=True, kw_only=True)
class Tokens(Layout):
    """One decision per token: a batch of size `[B]` holds `[B, T]` decisions.

    Position `t` of every entry belongs to `tokens[:, t]`; only the model wrapper shifts.

    Attributes:
        attention_mask: False on padding. Read if it is there.
        token_mask: True on the tokens that the policy chose.
    """

    tokens: Key = "tokens"
    attention_mask: Key = "attention_mask"
    token_mask: Key = "token_mask"
    old_log_prob: Key = "old_log_prob"

    _decision: ClassVar[str] = "token"

    def _shape(self, batch: TensorDictBase) -> torch.Size:
        if batch.ndim != 1:
            raise ValueError(
                f"The batch has size {list(batch.shape)}, but Tokens() needs [B], one row per sequence. "
                "Flatten rows with batch.reshape(-1), or set batch.batch_size = [B] if the last is tokens."
            )
        chosen = batch.get(self.token_mask, None)
        if not isinstance(chosen, Tensor):
            advice = "Store a [B, T] tensor that is true on the tokens that the policy chose."
            raise missing([self.token_mask], batch, advice)
        tokens = batch.get(self.tokens, None)
        shape = (tokens if isinstance(tokens, Tensor) else chosen).shape[:2]
        if len(shape) != 2 or not same_but_for_ones(chosen.shape, shape):
            wanted = f"{list(shape)} like {show(self.tokens)}" if len(shape) == 2 else "[B, T]"
            raise ValueError(
                f"{show(self.token_mask)} has shape {list(chosen.shape)}, but must be {wanted}. "
                "Position t of every entry belongs to tokens[:, t]; do not shift it."
            )
        return shape


def as_list(keys: Keys | None) -> list[Key]:
    return [] if keys is None else keys if isinstance(keys, list) else [keys]
