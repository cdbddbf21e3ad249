"""A batch's tokens as one list without padding, whether its rows were padded or packed."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives.lm._readers import PAD

NOWHERE = -1
"""The index of a last entry in each list of tokens, which stands for padding."""


class Sequences:
    """A flat list of the tokens in `text`, `[B, T]`, without those that are `PAD`.

    `chosen` marks the tokens that the policy chose, and `begins` the first token of each sequence.

    Attributes:
        ids, row, column, sequence, position: Each token's id, and its place in the batch and its sequence.
        predicts: For each token, whether the next one is chosen.
        starts, ends, first_chosen, last_chosen: Indices of tokens, for each sequence that has a chosen one.
        is_packed: Whether any row has several such sequences.
    """

    def __init__(self, text: Tensor, chosen: Tensor, begins: Tensor) -> None:
        real = text != PAD
        row, column = real.nonzero().unbind(1)
        chosen, begins = chosen[real], begins[real]
        starts, sequence = begins.nonzero()[:, 0], begins.cumsum(0) - 1
        position = torch.arange(len(row), device=text.device) - starts[sequence]
        self.ids, self.predicts = pad(text[real], (0, 1), value=PAD), pad(chosen, (0, 1)).roll(-1)
        self.row, self.column = pad(row, (0, 1)), pad(column, (0, 1))
        self.sequence, self.position = pad(sequence, (0, 1), value=len(starts)), pad(position, (0, 1))

        picked = chosen.nonzero()[:, 0]
        scored, counts = sequence[picked].unique_consecutive(return_counts=True)
        self.starts, self.ends = starts[scored], pad(starts, (0, 1), value=len(row))[scored + 1]
        self.first_chosen, self.last_chosen = picked[counts.cumsum(0) - counts], picked[counts.cumsum(0) - 1]
        self.is_packed = bool((row[self.starts].diff() == 0).any())
