"""Checks for packed rows that the loss, or the actor, treats as single sequences."""

from collections.abc import Iterator

import torch
from torch import Tensor

from objectives._utils.keys import Key, path, show
from objectives.auditing.gap import TOLERANCE
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding
from objectives.batch.packing import is_packed


def undeclared(probe: Probe) -> Iterator[Finding]:
    layout = probe.layout
    if layout.position_ids is None or layout.positions_in(probe.batch) is not None:
        return
    sign = next(_signs(probe), None)
    if sign is not None:
        yield Finding(
            "packed",
            f"The rows look packed: {sign}. But there is no {show(layout.position_ids)}, so each row counts "
            "as one sequence, whose later parts attend to the earlier. Store position_ids that restart at 0, "
            "or use pack. If each row is one conversation, pass layout=Tokens(position_ids=None).",
        )


def missed_starts(probe: Probe) -> Iterator[Finding]:
    key = probe.layout.positions_in(probe.batch)
    if key is None:
        return
    positions = probe.view.read(key)
    attended = probe.view.attended().dense(positions.device)
    back = (positions.diff() < 0) & (positions[:, 1:] != 0) & attended[:, 1:] & attended[:, :-1]
    if (back & probe.mask.flip(1).cumsum(1).flip(1)[:, 1:].bool()).any():
        yield Finding(
            "packed",
            f"{show(key)} falls back to {positions[:, 1:][back][0].item()} within a row, but a sequence "
            "begins only at 0, so these count as one. Count each sequence from 0.",
        )


def entries_per_row(probe: Probe) -> Iterator[Finding]:
    advantage = probe.stored(probe.layout.advantage)
    if advantage is not None and advantage.shape[:2] != probe.view.shape and is_packed(probe.view):
        yield Finding(
            "packed",
            f"{show(probe.layout.advantage)} has one value per row, but the rows hold several sequences. "
            "Store each sequence's own at its tokens, as pack does.",
        )


def leaking_actor(probe: Probe) -> Iterator[Finding]:
    """Change the first sequence of each row, and see whether the others notice."""
    tokens = probe.stored(probe.layout.tokens)
    if probe.actor is None or tokens is None or not is_packed(probe.view):
        return
    attended, index = probe.view.attended().dense(tokens.device), probe.valid.index
    first = attended & (index == index.masked_fill(~attended, index.shape[1]).amin(1, keepdim=True))
    other = torch.where(tokens == tokens[attended].max(), tokens[attended].min(), tokens[attended].max())
    changed = probe.score(probe.batch.copy().set(probe.layout.tokens, torch.where(first, other, tokens)))
    live = probe.scores.log_prob
    noise = (probe.score().log_prob - live).abs().max()  # from dropout, which has its own check
    half = any(weight.element_size() < 4 for weight in probe.actor.parameters())
    moved = ((changed.log_prob - live).abs() > (0.1 if half else TOLERANCE) + 4 * noise) & ~first
    if (moved & probe.mask).any():
        yield Finding(
            "packed",
            f"The live log-prob depends on another sequence of its row at {probe.where(moved)}. Make the "
            f"actor keep them apart by {show(probe.layout.position_ids)}, as TokenScorer does.",
        )


def _signs(probe: Probe) -> Iterator[str]:
    layout = probe.layout
    for key, entry in probe.batch.items(True, True):
        if path(key)[-1].startswith("cu_seq"):
            yield f"there is a {show(key)}"
        if not isinstance(entry, Tensor) or entry.shape not in (probe.view.shape, (*probe.view.shape, 1)):
            continue
        entry = entry.reshape(probe.view.shape)
        if key == layout.attention_mask and (entry > 1).any():
            yield f"{show(key)} numbers the sequences"
        elif key in (layout.advantage, layout.group_id) and _changes_only_between_answers(entry, probe.mask):
            yield f"{show(key)} is constant along each run of chosen tokens, but differs between a row's runs"
        elif _restarts(key, entry, layout.tokens):
            yield f"{show(key)} counts from 0 several times in a row"


def _changes_only_between_answers(entry: Tensor, chosen: Tensor) -> bool:
    (rows, columns), values = chosen.nonzero(as_tuple=True), entry[chosen]
    same_row, changes = rows.diff() == 0, values[1:] != values[:-1]
    adjacent = same_row & (columns.diff() == 1)
    return bool(adjacent.any() and not (changes & adjacent).any() and (changes & same_row).any())


def _restarts(key: Key, entry: Tensor, tokens: Key) -> bool:
    if key == tokens or entry.is_floating_point() or entry.dtype is torch.bool:
        return False
    starts = (entry[:, :-2] == 0) & (entry[:, 1:-1] == 1) & (entry[:, 2:] == 2)
    return bool((starts.sum(1) > 1).any() and ((entry.diff() == 1) | (entry[:, 1:] == 0)).all())
