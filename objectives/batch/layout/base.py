"""What all layouts share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.internals import lookup
from objectives._utils.keys import Key
from objectives.batch.layout.spelling import DEFAULT, renamed, settle

Keys = Key | list[Key]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What all layouts share. Each field is the key of an entry; nested keys are tuples.

    By default `mask` and `weight` are used only if the batch has them. If you pass a key, the batch must
    have it. Pass `None` to ignore the entry.

    Attributes:
        mask: False on padding and invalid samples, which are absent from everything. The key that you name,
            or each key of a list, counts in addition to TorchRL's own masks, such as `("collector", "mask")`.
        weight: Multiplies the terms, not the denominators. Default: `"priority_weight"`.
        log_prob: The live log-prob, when the actor writes one or there is no actor.
        entropy: The live entropy, likewise.
        old_kl: The live KL(old ‖ live), likewise, for a `KL` whose estimator is `"exact"`.
        ref_kl: The same for KL(live ‖ reference).
        old_log_prob: The log-prob under the policy that the update starts from.
        ref_log_prob: The log-prob under a fixed reference policy.
        generation_log_prob: The log-prob that the sampler saw.

    Examples:
        >>> from objectives import Steps
        >>> Steps(advantage=("cost", "advantage")).advantage
        ('cost', 'advantage')
    """

    mask: Keys | None = DEFAULT
    weight: Key | None = DEFAULT
    log_prob: Key = "log_prob"
    entropy: Key = "entropy"
    old_kl: Key = "old_kl"
    ref_kl: Key = "ref_kl"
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

    decision: ClassVar[str]  # what one decision is: a "step", an "agent and step" or a "token"
    per_agent: ClassVar[bool] = False  # whether the decisions of a sample stand side by side, not in a row

    def __post_init__(self) -> None:
        settle(self)

    def shape_of(self, batch: TensorDictBase) -> torch.Size:
        """The shape of the batch's decisions."""
        raise NotImplementedError

    def places(self, key: Key) -> tuple[Key, ...]:
        """Where an entry may be, best first. Modules write to the first."""
        return (key,)

    def is_optional(self, key: Keys | None) -> bool:
        """Whether `key` is a default that nobody named, so that a batch may lack it."""
        return key in self._if_present

    def mask_keys(self) -> list[Key]:
        """The masks that may be read: those that the user named, and then TorchRL's own."""
        return (
            list(dict.fromkeys([*self._named_masks(), *self._usual_masks()])) if self.mask is not None else []
        )

    def masks_in(self, batch: TensorDictBase) -> list[Key]:
        """Where the masks are that are read in this batch."""
        if self.mask is None:
            return []
        found = [self.find(batch, key) or key for key in self._named_masks()]
        return found + [key for key in self._usual_masks() if key not in found and self._is_mask(batch, key)]

    def turns_in(self, batch: TensorDictBase) -> list[Key]:
        """Those of them that are false where an agent waits while the episode goes on."""
        return []

    def _named_masks(self) -> list[Key]:
        return [] if self.is_optional(self.mask) else as_list(self.mask)

    def _usual_masks(self) -> list[Key]:
        return [("collector", "mask"), "shifted_valid"]  # TorchRL's GAE(shifted=True) writes the second

    def _is_mask(self, batch: TensorDictBase, key: Key) -> bool:
        return lookup(batch, key) is not None

    def ids_in(self, batch: TensorDictBase) -> Key | None:
        """Where the trajectory ids are."""
        return None

    def episodes_in(self, batch: TensorDictBase) -> Key | None:
        """The entry that says which samples are the turns of one episode."""
        return None

    def choices_in(self, batch: TensorDictBase) -> list[Key]:
        """The flags that are false at real positions where the policy chose nothing."""
        return []

    def padding_in(self, batch: TensorDictBase) -> list[Key]:
        """Those of them that are false where a network sees nothing."""
        return []

    def positions_in(self, batch: TensorDictBase) -> Key | None:
        """The entry that says where sequences begin, if a row may hold several."""
        return None

    def structure_keys(self) -> list[Key]:
        """All entries that say which decisions there are."""
        return self.mask_keys()

    def find(self, batch: TensorDictBase, key: Key) -> Key | None:
        """Where the entry is in `batch`, or `None`."""
        for place in self.places(key):
            if lookup(batch, place) is not None:
                return place
        return None

    def is_per_decision(self, place: Key, found: torch.Size, shape: torch.Size) -> bool:
        """Whether an entry of shape `found` has a row for each decision, and not one for each sample."""
        return found[: len(shape)] == shape

    def shape_advice(self, found: torch.Size, shape: torch.Size) -> str:
        """What to do about an entry whose shape does not fit the decisions'."""
        raise NotImplementedError

    def cut(
        self, batch: TensorDictBase, used: Tensor | None, rows: int | None, tokens: int | None
    ) -> list[TensorDictBase]:
        """The batch in parts of at most so many rows and tokens, without the columns that are not `used`."""
        if tokens is not None:
            kind = type(self).__name__
            raise ValueError(f"max_tokens needs layout=Tokens(), not {kind}(). Use micro_batch_size.")
        return list(batch.split(rows)) if rows and len(batch) else [batch]

    def blank_row(self, batch: TensorDictBase) -> TensorDictBase:
        """One row like those of an empty batch, on which a network can run."""
        return batch.new_zeros(torch.Size(max(length, 1) for length in batch.shape))

    def impose(self, other: Any, entries: TensorDictBase) -> None:
        """Make a network that reads `entries` by the layout `other` see the decisions that this one does."""

    def action_keys(self) -> list[Key] | None:
        """The actions that the user named, or `None` where no actor's distribution can be scored."""
        return None

    def head_flags(self) -> Mapping[Key, Key]:
        """For each head that sometimes has no effect, the flag that says when it has."""
        return {}

    def old_keys(self) -> list[Key]:
        """Where the old log-probs are, when no distribution names keys of its own."""
        return as_list(self.old_log_prob) or ["old_log_prob"]

    def with_keys(self, **keys: Keys | None) -> Self:
        """A copy with other keys, named and understood as by TorchRL's `set_keys`."""
        return renamed(self, keys)


def as_list(keys: Keys | None) -> list[Key]:
    return [] if keys is None else keys if isinstance(keys, list) else [keys]
