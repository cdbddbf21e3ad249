"""Reading a batch through a layout, with every key and shape checked."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.checks import check_count, describe, wrong_type
from objectives._utils.internals import lookup
from objectives._utils.keys import Key, missing, ragged, show
from objectives._utils.numerics import constant, same_but_for_ones
from objectives.batch.advice import advice_for
from objectives.batch.layout import Layout
from objectives.batch.selection import PackedSelection, Selection


class BatchView:
    """A batch, read through a layout.

    Every read returns a tensor that broadcasts against `shape`, or raises an error that names the key.

    Attributes:
        batch: The TensorDict itself.
        layout: Where things are in it.
        shape: The shape of its decisions.

    Examples:
        >>> from objectives import Steps
        >>> from tensordict import TensorDict
        >>> BatchView(TensorDict(cost=[[1], [2]], batch_size=[2]), Steps()).number("cost")
        tensor([1., 2.])
    """

    def __init__(self, batch: TensorDictBase, layout: Layout) -> None:
        if not isinstance(batch, TensorDictBase):
            raise wrong_type("The batch", batch, "a TensorDict: TensorDict({...}, batch_size=[B])")
        dims = len(batch.batch_size)
        if dims == 0:
            raise ValueError("The batch has the batch size []. Build it with batch_size=[number of samples].")
        if -1 in batch.batch_size:
            raise ValueError(
                f"The batch has size {list(batch.shape)}: its rows differ in length. Pad them, as "
                "split_trajectories does by default, or join them with torch.cat."
            )
        self.batch = batch
        self.layout = layout
        self.shape = layout.shape_of(batch)
        self.has_sequences = len(self.shape) > dims
        self._device: torch.device | None = None

    def find(self, key: Key) -> Key | None:
        """Where the entry is, or `None`."""
        return self.layout.find(self.batch, key)

    def tensor(self, key: Key, advice: str = "") -> Tensor:
        """The entry as it is stored, of any shape."""
        for place in self.layout.places(key):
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
        raise missing(self.layout.places(key), self.batch, advice or advice_for(key, self.batch, self.layout))

    def read(self, key: Key) -> Tensor:
        """An entry with one value per decision or per sample."""
        return self.fit(key, self.tensor(key))

    def number(self, key: Key) -> Tensor:
        """An entry as a constant, in float32 or wider."""
        return constant(self.read(key))

    def flag(self, key: Key) -> Tensor:
        """An entry as booleans."""
        return self.read(key).bool()

    def log_prob(self, key: Key, advice: str = "") -> Tensor:
        """A stored log-prob, as a constant."""
        return constant(self.fit_log_prob(key, self.tensor(key, advice)))

    def fit(self, key: Key, entry: Tensor) -> Tensor:
        """`entry`, which has one value per decision or per sample, shaped to broadcast."""
        if entry.shape == self.shape:
            return entry
        if same_but_for_ones(entry.shape, self.shape):
            return entry.squeeze(-1) if entry.ndim == len(self.shape) + 1 else entry.reshape(self.shape)
        if same_but_for_ones(entry.shape, self.batch.batch_size):
            return entry.reshape(*self.batch.batch_size, 1)
        raise self._wrong_shape(key, entry)

    def fit_log_prob(self, key: Key, entry: Tensor) -> Tensor:
        """Unlike other entries, a log-prob is never shared by the decisions of a sample."""
        if not entry.is_floating_point():
            raise ValueError(f"{show(key)} has dtype {entry.dtype}, but log-probs must be floating point.")
        if not same_but_for_ones(entry.shape, self.shape):
            raise self._wrong_shape(key, entry)
        return self.fit(key, entry)

    def fit_vector(self, place: Key, entry: Tensor) -> Tensor:
        """`entry` as `[*decisions, ...]`. One that a team shares is repeated for each agent."""
        if self.layout.is_per_decision(place, entry.shape, self.shape):
            return entry
        if not self.layout.per_agent or len(self.layout.places(place)) == 1:
            raise self._wrong_shape(place, entry)
        return entry.unsqueeze(self.batch.ndim).expand(*self.shape, *entry.shape[self.batch.ndim :])

    def _wrong_shape(self, key: Key, entry: Tensor) -> ValueError:
        if entry.is_nested:
            return ragged(key)
        return ValueError(
            f"{show(key)} has shape {list(entry.shape)}, but there is one decision per "
            f"{self.layout.decision}, {list(self.shape)}. {self.layout.shape_advice(entry.shape, self.shape)}"
        )

    def has(self, key: Key) -> bool:
        """Whether an optional entry is to be read: it is there, or the user named it."""
        return not self.layout.is_optional(key) or self.find(key) is not None

    def real(self) -> Selection:
        """The positions that the mask does not call padding."""
        return self._where(self.layout.masks_in(self.batch))

    def decisions(self) -> Selection:
        """The real positions at which the policy chose."""
        return self._where([*self.layout.masks_in(self.batch), *self.layout.choices_in(self.batch)])

    def attended(self) -> Selection:
        """The positions that a network sees, whatever the masks say."""
        return self._where(self.layout.padding_in(self.batch))

    def present(self, device: torch.device) -> Tensor:
        """For each sample, whether it is no padding. A step in which an agent only waits is present."""
        turns = self.layout.turns_in(self.batch)
        masks = [self._read_mask(key) for key in self.layout.masks_in(self.batch) if key not in turns]
        present = torch.ones(self.batch.shape, dtype=torch.bool, device=device)
        for mask in masks:
            present = present & mask.reshape(*self.batch.shape, -1).any(-1)
        return present

    def turns(self) -> Tensor | None:
        """Where an agent acts, or `None` if no mask tells the agents apart."""
        return self._where(self.layout.turns_in(self.batch)).mask

    def trajectory_ids(self) -> Tensor | None:
        """Each sample's trajectory id, if the batch has them."""
        key = self.layout.ids_in(self.batch)
        return None if key is None else self.read(key).reshape(*self.batch.shape, -1)[..., 0]

    def cut(self, rows: int | None, tokens: int | None) -> list[TensorDictBase]:
        """The batch in parts of at most so many rows and tokens, without columns that are all padding."""
        for name, limit in (("micro_batch_size", rows), ("max_tokens", tokens)):
            if limit is not None:
                check_count(name, limit)
        padding = self.layout.padding_in(self.batch)
        used = self._where([*self.layout.masks_in(self.batch), *padding]).mask if padding else None
        return self.layout.cut(self.batch, used, rows, tokens)

    def _where(self, flags: list[Key]) -> Selection:
        found, key = Selection(None, self.shape, self.has_sequences), self.layout.positions_in(self.batch)
        if key is not None:
            for padding in self.layout.padding_in(self.batch):
                found = found.only(self.flag(padding))
            found = PackedSelection.of(key, self.tensor(key, "It says where sequences begin."), found)
        for key in flags:
            found = found.only(self._read_mask(key))
        return found

    def _read_mask(self, place: Key) -> Tensor:
        """A mask at the root is not the one of that name in a group of agents."""
        is_shadowed = self.layout.per_agent and isinstance(entry := lookup(self.batch, place), Tensor)
        return self.fit(place, entry).bool() if is_shadowed else self.flag(place)

    def counted(self, flag: Tensor, valid: Selection) -> Selection:
        """What to count a flag over: the valid sequences if it is per sample, or else the decisions."""
        if flag.shape != self.shape:
            return valid.of_sequences()
        repeated = self.attended().is_repeated(flag)
        return valid if repeated is None else valid.only(valid.of_sequences().dense(flag.device) | ~repeated)

    def time_dim(self) -> int:
        """The batch dimension named `"time"`, or else the last."""
        names = self.batch.names
        return names.index("time") if "time" in names else self.batch.ndim - 1

    def write(self, key: Key, value: Tensor) -> None:
        """Store an entry where the layout looks for it first."""
        self.batch.set(self.layout.places(key)[0], value)

    def _meet_device(self, key: Key, device: torch.device) -> None:
        """The first entry that is read says which device the others must be on."""
        if self._device is not None:
            raise ValueError(
                f"{show(self._first)} is on {self._device}, but {show(key)} is on {device}. "
                "Move the whole batch with batch.to(device)."
            )
        self._first: Key = key
        self._device = device


def device_of(batch: TensorDictBase) -> torch.device:
    return batch.device or next(leaf.device for leaf in batch.values(True, True) if isinstance(leaf, Tensor))


def stand_in(batch: TensorDictBase, layout: Layout) -> TensorDictBase:
    """One row of zeros like those of an empty batch, since many networks cannot run on no rows."""
    row = layout.blank_row(batch)
    for key, entry in batch.items(True, True):
        if isinstance(entry, Tensor) and entry.requires_grad:  # so that backward still has a graph to run
            row.set(key, row.get(key) + entry.sum())
    return row
