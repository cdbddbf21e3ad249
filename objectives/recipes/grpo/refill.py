"""DAPO's dynamic sampling: a group of equal rewards has no advantage, so another takes its place."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.distributed import Group, sum_over


def refill(
    batch: TensorDictBase, more: Iterator[TensorDictBase], group_size: int, process_group: Group
) -> TensorDictBase:
    """`batch`, with its equal groups replaced by unequal ones from `more`, for as long as that lasts.

    All ranks take equally many batches, and so stay at the same place in the prompts. The result also has
    `refills`, that number, and `reward_before_refill`, which the choice of groups does not bias.
    """
    groups, refills = batch.reshape(-1, group_size).clone(), 0
    while (
        sum_over((equal := ~_teaches(groups)).sum(), process_group) and (new := next(more, None)) is not None
    ):
        new, refills = new.reshape(-1, group_size), refills + 1
        for old, found in zip(equal.nonzero()[:, 0], _teaches(new).nonzero()[:, 0], strict=False):
            groups[old] = new[found]
    counts = torch.full_like(batch["group_id"], refills)
    return groups.reshape(-1).update({"refills": counts, "reward_before_refill": batch["next", "reward"]})


def _teaches(groups: TensorDictBase) -> Tensor:
    reward, rewarded = groups["next", "reward"][..., 0], groups["next", "rewarded"][..., 0]
    return reward.where(rewarded, -torch.inf).amax(1) > reward.where(rewarded, torch.inf).amin(1)
