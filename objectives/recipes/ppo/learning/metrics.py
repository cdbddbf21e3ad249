"""What the run folder records about a rollout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives._utils.distributed import Group, list_over, sum_over
from objectives.recipes.run.epoch import summarize
from objectives_envs.base import SUCCESS


def rollout_metrics(rollout: TensorDictBase, process_group: Group) -> dict[str, Tensor]:
    """Summarise a rollout over all ranks: the age of its steps, and the mean return or NaN."""
    ended, age = rollout["next", "done"], rollout["policy_age"]
    fresh = rollout.get(("collector", "mask"), torch.ones_like(age, dtype=torch.bool))
    returns = torch.where(ended, rollout["next", "episode_return"], 0.0)
    sums = torch.stack([returns.sum(), ended.sum(), age.sum(), fresh.sum(), (~fresh).sum()])
    total_return, episodes, total_age, kept, dropped = sum_over(sums, process_group)
    return {
        "return": total_return / episodes,
        "episodes": episodes.long(),
        "policy_age": total_age / (kept + dropped),
        "num_stale_dropped": dropped.long(),
    }


def with_endings(row: Mapping[str, Any], rollout: TensorDictBase, process_group: Group) -> dict[str, Any]:
    """Add to `row` the mean of each number that ``info`` held at the ends of the rollout's episodes."""
    own = {name: sums.tolist() for name, sums in rollout.get_non_tensor("endings").items()}
    ranks, means = [own] if process_group is None else list_over(own, process_group), {}
    for name in sorted({name for each in ranks for name in each}):
        total, count = map(sum, zip(*(each.get(name, (0, 0)) for each in ranks), strict=True))
        if count and name in SUCCESS:  # some tasks mention it only when there is one
            count = max(count, int(row["episodes"]))
        is_taken = name in (*row, "iteration", "seconds") or name.startswith("eval_")
        means[f"info/{name}" if is_taken else name] = total / count if count else math.nan
    return {**row, **means}


def team_metrics(groups: Mapping[str | None, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Merge the groups' metrics, weighted by their valid steps. With several, add each one's own."""
    if len(groups) == 1:
        return next(iter(groups.values()))
    each = {
        f"{group}/{name}": value if name.startswith("num_") else value.where(own["num_valid"] > 0, torch.nan)
        for group, own in groups.items()
        for name, value in own.items()
    }
    parts = list(groups.values())
    return summarize(parts, torch.stack([part["num_valid"] for part in parts])) | each


def epoch_metrics(steps: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Merge the metrics of an epoch's minibatches. Those without a valid step are left out."""
    return summarize(steps, torch.stack([step["num_valid"] for step in steps]) > 0)


def has_living(rollout: TensorDictBase, group: str | None) -> bool:
    """Whether any agent of the group acted in the rollout."""
    alive = None if group is None else rollout.get((group, "mask"), None)
    return alive is None or bool(alive.any())
