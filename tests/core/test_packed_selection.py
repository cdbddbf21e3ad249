"""The sums and places within packed sequences, on rows small enough to work out by hand."""

import torch

from objectives.batch.selection import PackedSelection, Selection


def packed(positions, chosen=None, device="cpu"):
    positions = torch.tensor([positions], device=device)
    every = PackedSelection.of("position_ids", positions, Selection(None, positions.shape, True))
    return every if chosen is None else every.only(torch.tensor([chosen]).bool())


def test_the_latest_decision_is_never_one_of_the_sequence_before():
    valid = packed([0, 0, 1, 2, 3, 0, 1], [1, 0, 0, 1, 0, 0, 1])
    assert valid.latest(torch.device("cpu")).tolist() == [[0, -1, -1, 3, 3, -1, 6]]


def test_every_token_may_be_a_sequence_of_its_own():
    valid = packed([0, 0, 0])
    assert valid.sequences and valid.sequence_sum(torch.tensor([[2, 3, 5]])).tolist() == [[2, 3, 5]]


def test_the_sum_of_flags_is_a_count():
    flags = torch.tensor([[1, 1, 1, 0, 1]]).bool()
    assert packed([0, 1, 2, 0, 1]).sequence_sum(flags).tolist() == [[3, 3, 3, 1, 1]]


def test_an_entry_counts_as_repeated_along_one_token_or_none():
    valid = packed([0, 1, 0, 1, 0], [1, 1, 0, 0, 1])
    assert valid.is_repeated(torch.tensor([[1, 2, 3, 4, 5]])).tolist() == [[False, False, True, True, True]]


def test_everything_is_made_on_the_device_of_the_positions():
    valid = packed([0, 1, 0], device="meta")
    made = [valid.of_sequences().mask, valid.latest(torch.device("meta")), valid.is_repeated(valid.index)]
    assert all(each.is_meta for each in made)
