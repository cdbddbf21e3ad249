"""Laying a batch's sequences out for the model, so that each is scored as if it were alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from objectives.lm._inputs import Inputs
from objectives.lm._lengths import LengthLimits
from objectives.lm._readers import CachedReader, HeadFunction, run_whole
from objectives.lm._shortcuts import calls_other_ranks
from objectives.lm._text import NOWHERE, Sequences

# What one more call of the model costs, in tokens: reading all weights, or launching all kernels.
_CPU_CALL, _ACCELERATOR_CALL = 64, 2048


class Prompts:
    """Rows of tokens, padded on the left, that come before the answers. Equal ones run once for all calls."""

    def __init__(self, model: nn.Module, tokens: Tensor) -> None:
        self._model = model
        self._distinct, self._of_row = tokens.unique(dim=0, return_inverse=True)

    def reader(self, rows: Tensor) -> CachedReader:
        """Return a reader that has read these rows."""
        return self._reader.branch(self._of_row[rows])

    @cached_property
    def _reader(self) -> CachedReader:
        reader = CachedReader(self._model)
        reader.read(self._distinct, torch.zeros_like(self._distinct, dtype=torch.bool))
        return reader


@dataclass
class Call:
    """One pass of the model over `grid`, `[R, W]`, which holds indices of the tokens in `text`.

    Attributes:
        arguments: What the model gets beside the tokens.
        begin: Gives a reader that has read what comes before each row, if anything does.
        output: What the model returned, once it has run.
    """

    text: Sequences
    grid: Tensor
    arguments: dict[str, Any] = field(default_factory=dict)
    begin: Callable[[], CachedReader] | None = None
    output: Any = None

    def predicts(self) -> Tensor:
        return self.text.predicts[self.grid]

    def predicted(self) -> Tensor:
        """Return the indices of the chosen tokens that the call predicts. Only here are tokens shifted."""
        return self.grid[self.predicts()] + 1

    def at_predicted(self, entry: Tensor) -> Tensor:
        """Return what an entry of the batch, `[B, T, *]`, holds at those tokens."""
        tokens = self.predicted()
        return entry[self.text.row[tokens], self.text.column[tokens]]

    def run(self, model: nn.Module, head: HeadFunction) -> Tensor:
        tokens, where = self.text.ids[self.grid], self.predicts()
        if self.begin is None:
            logits, self.output = run_whole(model, tokens, where, head, **self.arguments)
            return logits
        return self.begin().read(tokens, where, head)


@dataclass(frozen=True)
class Planner:
    """Chooses the cheapest calls that are known to be right.

    Attributes:
        share_prompts: Whether prompts may run once, through the cache.
        keep_packed: Whether sequences may share a row.
        run_to_end: Whether the tokens after a sequence's last chosen one must run too.
    """

    model: nn.Module
    text: Sequences
    inputs: Inputs
    limits: LengthLimits
    share_prompts: bool = False
    keep_packed: bool = False
    run_to_end: bool = False

    def calls(self) -> list[Call]:
        text = self.text
        if not len(text.starts):  # Still a call, so that every weight gets a gradient and no rank waits.
            return [Call(text, text.starts.new_full((1, 1), NOWHERE))]
        if self.inputs.per_row and text.is_packed:
            raise ValueError(
                f'"{next(iter(self.inputs.per_row))}" has one value per row, but a row holds several '
                "sequences, so it is not known whose it is. Leave such a batch padded."
            )
        sizes = text.ends - text.starts
        self.limits.check(int(sizes.max()))
        regimes = self.limits.rope_regimes(sizes)
        calls = [
            call for regime in regimes.unique() for call in self._calls(regimes == regime, short=not regime)
        ]
        if len(calls) > 1 and calls_other_ranks(self.model):
            raise ValueError(
                f"This model's rotary embedding changes with the length, so sequences of {int(sizes.min())} "
                f"and {int(sizes.max())} tokens need separate calls, and all ranks must call a sharded or "
                "replicated model equally often. Use accumulate(micro_batch_size=1) on padded rows."
            )
        return calls

    def _calls(self, among: Tensor, short: bool) -> list[Call]:
        text, which = self.text, among.nonzero()[:, 0]
        fast = short and not self.inputs
        ends = text.last_chosen if fast and not self.run_to_end else text.ends
        starts, ends = text.starts[which], ends[which]
        if text.is_packed and fast and self.keep_packed:
            grid = _packed_grid(starts, ends, text.row[starts])
            if grid.shape[1] < self.limits.max_columns:
                return [Call(text, grid, {"position_ids": text.position[grid], "attention_mask": None})]
        if fast and self.share_prompts and not self.run_to_end and not text.is_packed:
            prompt_ends = text.first_chosen[which] - 1
            if self.limits.is_short(
                max(int((prompt_ends - starts).max()), 1) + int((ends - prompt_ends).max())
            ):
                return self._after_prompts(starts, prompt_ends, ends)
        if calls_other_ranks(self.model) or (self.inputs and not text.is_packed):
            return [self._padded(starts, ends)]
        return [self._padded(starts[rows], ends[rows]) for rows in _group_by_length(ends - starts)]

    def _after_prompts(self, starts: Tensor, prompt_ends: Tensor, ends: Tensor) -> list[Call]:
        prompts = Prompts(self.model, self.text.ids[_grid(starts, prompt_ends, pad_left=True)])
        return [
            Call(self.text, _grid(prompt_ends[rows], ends[rows]), begin=partial(prompts.reader, rows))
            for rows in _group_by_length(ends - prompt_ends)
        ]

    def _padded(self, starts: Tensor, ends: Tensor) -> Call:
        text, grid = self.text, _grid(starts, ends)
        if not self.inputs:
            return Call(text, grid)
        # Attention within an image or a prefix goes both ways, so here the padding needs a mask.
        arguments = self.inputs.at(text.row[starts], text.column[grid])
        return Call(text, grid, {**arguments, "attention_mask": (grid != NOWHERE).long()})


def spread(calls: list[Call], parts: list[Tensor], shape: torch.Size) -> Tensor:
    """Lay out each call's results for the tokens that it predicts as `[B, T, *]`, with 0 elsewhere."""
    text, tokens, flat = calls[0].text, torch.cat([call.predicted() for call in calls]), torch.cat(parts)
    return flat.new_zeros(*shape, *flat.shape[1:]).index_put((text.row[tokens], text.column[tokens]), flat)


def _grid(starts: Tensor, ends: Tensor, pad_left: bool = False) -> Tensor:
    """Return a padded row of indices for each range. There is at least one column."""
    width = max(int((ends - starts).max()), 1)
    grid = (ends - width if pad_left else starts)[:, None] + torch.arange(width, device=starts.device)
    return grid.masked_fill((grid < starts[:, None]) | (grid >= ends[:, None]), NOWHERE)


def _packed_grid(starts: Tensor, ends: Tensor, rows: Tensor) -> Tensor:
    """Return the indices of the ranges one after the other, each range in its row of `rows`."""
    lengths = ends - starts
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    indices = shifts + torch.arange(len(shifts), device=starts.device)
    counts = rows.repeat_interleave(lengths).unique_consecutive(return_counts=True)[1]
    return pad_sequence(list(indices.split(counts.tolist())), batch_first=True, padding_value=NOWHERE)


def _group_by_length(lengths: Tensor) -> list[Tensor]:
    """Group the indices by length, splitting wherever that saves more padding than another call costs."""
    cost = _CPU_CALL if lengths.is_cpu else _ACCELERATOR_CALL
    groups, uncut = [], [lengths.argsort(descending=True, stable=True)]
    while uncut:
        rows = uncut.pop()
        saved = (lengths[rows[0]] - lengths[rows]) * torch.arange(len(rows), 0, -1, device=rows.device)
        most, place = saved.max(0)
        if most > cost:
            uncut += rows.tensor_split([int(place)])
        else:
            groups.append(rows.sort().values)
    return groups
