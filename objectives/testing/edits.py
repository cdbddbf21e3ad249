"""Changes to a batch that, by the laws, must make no difference."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key, leaf_keys
from objectives._utils.numerics import align
from objectives.batch.layout import Layout
from objectives.batch.rewards import rewarded
from objectives.batch.view import device_of
from objectives.testing.subject import NotApplicable, Subject


def random_flags(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Random flags: false on all of the first row, true on all of the second, and mixed after."""
    flags = torch.rand(shape, generator=generator) < 0.4
    flags[0], flags[1] = False, True
    return flags


def mask_key(subject: Subject) -> Key:
    """The entry to mask with. A TorchRL language-model loss has only its token mask."""
    layout, choices = subject.layout, subject.layout.choices_in(subject.batch)
    if choices and (layout.mask is None or not subject.ours):
        return choices[0]
    if layout.mask is None:
        raise NotApplicable("the layout has mask=None")
    return layout.mask_keys()[0]


def masked(subject: Subject, batch: TensorDictBase, where: Tensor) -> TensorDictBase:
    """`batch` with the mask also false at the samples `where`."""
    key = subject.view(batch).find(mask_key(subject)) or mask_key(subject)
    mask = batch.get(key, torch.ones(batch.shape, dtype=torch.bool, device=device_of(batch)))
    return batch.copy().set(key, mask.masked_fill(align(where.to(mask.device), mask), 0))


def partly_masked(subject: Subject, generator: torch.Generator) -> TensorDictBase:
    return masked(subject, subject.batch, random_flags(subject.batch.shape, generator))


def filled(subject: Subject, batch: TensorDictBase, value: float, inputs: float | None) -> TensorDictBase:
    """`batch` with `value` in every float at an excluded decision; network inputs get `inputs` or stay."""
    view, out = subject.view(batch), batch.copy()
    valid = view.decisions().dense(device_of(batch))
    flags = [mask_key(subject), *subject.layout.structure_keys()]
    for key in leaf_keys(batch):
        entry, fill = batch.get(key), inputs if subject.is_input(key) else value
        if isinstance(entry, Tensor) and entry.is_floating_point() and fill is not None and key not in flags:
            used = valid if entry.shape[: valid.ndim] == valid.shape else valid.any(-1)
            if key == view.find(subject.layout.reward) and view.has_sequences and used is valid:
                used = rewarded(view, valid.device)
            out.set(key, entry.masked_fill(~align(used, entry), fill))
    return out


def with_rows(subject: Subject, batch: TensorDictBase, dim: int) -> TensorDictBase:
    """`batch` with a masked copy of its first three positions appended along `dim`."""
    extra = batch[(slice(None),) * dim + (slice(3),)]
    parts = [masked(subject, batch, torch.tensor(False)), masked(subject, extra, torch.tensor(True))]
    return torch.cat(parts, dim)


def with_columns(layout: Layout, batch: TensorDictBase, width: int) -> TensorDictBase:
    """A token batch with up to three more columns of padding on the right."""
    out = batch.copy()
    for key in leaf_keys(batch):
        entry = batch.get(key)
        if isinstance(entry, Tensor) and entry.shape[1:2] == (width,):
            extra = entry[:, :3] * 0 if key in layout.choices_in(batch) else entry[:, :3]
            out.set(key, torch.cat([entry, extra.to(entry.dtype)], 1))
    return out
