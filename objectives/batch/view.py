"""Reading a batch through a layout, with every key and shape checked."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.checks import check_type, describe
from objectives._utils.keys import Key, lookup, missing, show
from objectives._utils.numerics import constant, same_but_for_ones
from objectives.batch.layout import Agents, Layout, Tokens
from objectives.batch.selection import Selection

NO_OLD_LOG_PROB = (
    "It is the log-prob from the time of acting. Build the actor with return_log_prob=True, "
    "or run Rescore(actor) on the batch before the first update."
)
_ADVICE = {
    "advantage": "Run an advantage module such as GAE or GroupAdvantage on the batch first.",
    "value_target": "Run GAE or TokenGAE on the batch first.",
    "state_value": "Store the critic's values from before the update, as GAE(critic) does.",
    "ref_log_prob": 'Score the batch with the reference policy first: Rescore(ref, into="ref_log_prob").',
    "generation_log_prob": "Store the log-probs that the sampler saw.",
    "group_id": "Give the answers to one prompt the same id.",
    "terminated": "It tells an episode's true end from a time limit, which done alone cannot.",
}


class BatchView:
    """A batch, read through a layout.

    Every read returns a tensor that broadcasts against `shape`, or raises an error that names the key.

    Attributes:
        batch: The TensorDict itself.
        layout: Where things are in it.
        shape: The shape of its decisions.
    """

    def __init__(self, batch: TensorDictBase, layout: Layout) -> None:
        check_type("The batch", batch, TensorDictBase, "a TensorDict: TensorDict({...}, batch_size=[B])")
        dims = len(batch.batch_size)
        if dims == 0:
            raise ValueError("The batch has the batch size []. Build it with batch_size=[number of samples].")
        self.batch = batch
        self.layout = layout
        self.shape = layout._shape(batch)
        self.has_sequences = len(self.shape) > dims
        self._device: torch.device | None = None

    def find(self, key: Key) -> Key | None:
        """Where the entry is, or `None`."""
        for place in self.layout._places(key):
            if lookup(self.batch, place) is not None:
                return place
        return None

    def tensor(self, key: Key, advice: str = "") -> Tensor:
        """The entry as it is stored, of any shape."""
        for place in self.layout._places(key):
            entry = lookup(self.batch, place)
            if isinstance(entry, Tensor):
                if entry.device != self._device:
                    self._meet_device(place, entry.device)
                return entry
            if entry is not None:
                found = describe(self.batch[place])
                raise ValueError(
                    f"{show(place)} is {found}, but must be a tensor. Convert or stack it first."
                )
        raise missing(self.layout._places(key), self.batch, advice or self._advice(key))

    def read(self, key: Key) -> Tensor:
        """An entry with one value per decision or per sample."""
        return self._fit(key, self.tensor(key))

    def number(self, key: Key) -> Tensor:
        """An entry as a constant, in float32 or wider."""
        return constant(self.read(key))

    def flag(self, key: Key) -> Tensor:
        """An entry as booleans."""
        return self.read(key).bool()

    def log_prob(self, key: Key, advice: str = "") -> Tensor:
        """A stored log-prob, as a constant."""
        return constant(self._fit_log_prob(key, self.tensor(key, advice)))

    def _head_log_prob(self, key: Key, head: Key, shape: torch.Size, active: Selection) -> Tensor:
        """A head's old log-prob. It is stored in the `shape` of the live one, or already summed."""
        try:
            stored = self.tensor(key)
        except KeyError:
            raise missing([key], self.batch, f"The head {show(head)} needs it. {NO_OLD_LOG_PROB}") from None
        if stored.is_floating_point() and same_but_for_ones(stored.shape, shape):
            return active._per_decision(constant(stored))
        return active.blank(constant(self._fit_log_prob(key, stored)))

    def _fit(self, key: Key, entry: Tensor) -> Tensor:
        if entry.shape == self.shape:
            return entry
        if same_but_for_ones(entry.shape, self.shape):
            return entry.reshape(self.shape)
        if same_but_for_ones(entry.shape, self.batch.batch_size):
            return entry.reshape(*self.batch.batch_size, 1)
        raise self._wrong_shape(key, entry)

    def _fit_log_prob(self, key: Key, entry: Tensor) -> Tensor:
        """Unlike other entries, a log-prob is never shared by the decisions of a sample."""
        if not entry.is_floating_point():
            raise ValueError(f"{show(key)} has dtype {entry.dtype}, but log-probs must be floating point.")
        if not same_but_for_ones(entry.shape, self.shape):
            raise self._wrong_shape(key, entry)
        return self._fit(key, entry)

    def _wrong_shape(self, key: Key, entry: Tensor) -> ValueError:
        if isinstance(self.layout, Tokens):
            advice = "Position t of every entry belongs to tokens[:, t]; do not shift or cut it."
            if entry.shape[:2] == self.shape:
                advice = "Give one number per token: of logits, the log-softmax gathered at the token."
        elif isinstance(self.layout, Agents):
            advice = "Give each agent one value; only rewards, flags, values and advantages may be shared."
        else:
            advice = (
                "If the last dimension is agents, pass layout=Agents(); if tokens, layout=Tokens(). "
                "Otherwise make whatever writes it give one number per step."
            )
        return ValueError(
            f"{show(key)} has shape {list(entry.shape)}, but there is one decision per "
            f"{self.layout._decision}, {list(self.shape)}. {advice}"
        )

    def _has(self, key: Key) -> bool:
        """Whether an optional entry is to be read: it is there, or the user named it."""
        return key not in self.layout._if_present or self.find(key) is not None

    def real(self) -> Selection:
        """The positions that the mask does not call padding."""
        real = Selection(None, self.shape, self.has_sequences)
        named = self.layout.mask not in self.layout._if_present
        for key in self.layout._mask_keys():
            if named or self.find(key) is not None:
                real = real.only(self.flag(key))
        return real

    def decisions(self) -> Selection:
        """The real positions at which the policy chose."""
        chosen = self.real()
        if isinstance(self.layout, Tokens):
            chosen = chosen.only(self.flag(self.layout.token_mask))
            if self.find(self.layout.attention_mask) is not None:
                chosen = chosen.only(self.flag(self.layout.attention_mask))
        return chosen

    def _sample_reward(self, key: Key, decisions: Selection) -> Tensor:
        """One reward per sequence: the stored one, or the sum over the sequence's decisions."""
        reward = self.number(key)
        per_decision = reward.shape == self.shape and self.has_sequences and self.shape[-1] > 1
        return decisions.sequence_sum(reward) if per_decision else reward

    def _time_dim(self) -> int:
        """The batch dimension named `"time"`, or else the last."""
        names = self.batch.names
        return names.index("time") if "time" in names else self.batch.ndim - 1

    def write(self, key: Key, value: Tensor) -> None:
        self.batch.set(self.layout._places(key)[0], value)

    def _meet_device(self, key: Key, device: torch.device) -> None:
        """The first entry that is read says which device the others must be on."""
        if self._device is not None:
            raise ValueError(
                f"{show(self._first)} is on {self._device}, but {show(key)} is on {device}. "
                "Move the whole batch with batch.to(device)."
            )
        self._first: Key = key
        self._device = device

    def _advice(self, key: Key) -> str:
        for name, group in self.batch.items():
            if isinstance(group, TensorDictBase) and group.ndim > len(self.shape) and key in group:
                return f'It is under "{name}". If those are agents, pass layout=Agents("{name}").'
        for name, named in vars(self.layout).items():
            if named == key:
                rename = f"If it has another key, pass layout={type(self.layout).__name__}({name}=...)."
                return f"{_ADVICE.get(name, '')} {rename}".strip()
        return "Store it, or correct the key."


def device_of(batch: TensorDictBase) -> torch.device:
    return batch.device or next(leaf.device for leaf in batch.values(True, True) if isinstance(leaf, Tensor))


def stand_in(batch: TensorDictBase, layout: Layout) -> TensorDictBase:
    """One row of zeros like those of an empty batch, since many networks cannot run on no rows."""
    size = torch.Size(max(length, 1) for length in batch.shape)
    row = batch.new_zeros(size)
    for key, entry in batch.items(True, True):
        if isinstance(entry, Tensor) and entry.requires_grad:  # so that backward still has a graph to run
            row.set(key, row.get(key) + entry.sum())
    if isinstance(layout, Tokens) and row.get(layout.attention_mask, None) is not None:
        row.get(layout.attention_mask).fill_(1)  # attention over nothing is NaN
    return row
