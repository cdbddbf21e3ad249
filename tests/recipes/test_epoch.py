import torch

from objectives.recipes.run.epoch import summarize


def test_an_epoch_sums_counts_keeps_extremes_and_averages_the_rest():
    names = ["num_valid", "max_error", "min_error", "minutes", "total"]
    steps = [dict.fromkeys(names, torch.tensor(value)) for value in (2.0, 9.0, 1.0)]
    assert summarize(steps) == {"num_valid": 12, "max_error": 9, "min_error": 1, "minutes": 4, "total": 4}
