import math

import pytest
import torch
from tensordict import TensorDict

from objectives.recipes.grpo.rollouts import refill
from tests.recipes.grpo.conftest import REWARDS


def groups(first_id, *rewards):
    reward = torch.tensor(rewards, dtype=torch.float32).reshape(-1, 1)
    ids = torch.arange(first_id, first_id + len(rewards)).repeat_interleave(2)
    return TensorDict(
        group_id=ids, next={"reward": reward, "rewarded": ~reward.isnan()}, batch_size=[len(ids)]
    )


def test_equal_groups_are_replaced_and_no_more_is_sampled_than_that_takes():
    first = groups(0, (1, 1), (0, 1), (math.nan, 1))
    more = iter([groups(3, (0, 0), (2, 3), (0, 0)), groups(6, (4, 5), (6, 7), (0, 0)), "unused"])
    batch = refill(first, more, 2, None)
    assert batch["group_id"].tolist() == [4, 4, 1, 1, 6, 6] and next(more) == "unused"
    assert batch["next", "reward"][:, 0].tolist() == [2, 3, 0, 1, 4, 5]
    assert batch["reward_before_refill"][:4, 0].tolist() == [1, 1, 0, 1] and batch["refills"][0] == 2


@pytest.mark.parametrize("collector", ["sync", "async"])
def test_a_refilled_step_trains_only_on_groups_that_teach(train, collector):
    options = ["--refill", "--refill-tries", 9, "--collector", collector, "--lr", 1e-4]
    metrics = train("--reward", f"{REWARDS}:only_some_prompts", *options).metrics
    assert min(metrics["reward"]) > 2.4 > min(metrics["reward_before_refill"]) and max(metrics["refills"]) > 0


def test_the_tries_are_bounded(train):
    assert (
        train("--reward", f"{REWARDS}:lengths", "--refill", "--refill-tries", 2).metrics["refills"] == [2] * 3
    )
