import math

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import objectives as o
from objectives.advantages.whiten import whiten
from objectives.batch.selection import Selection
from tests.tools import batch_of, close, f64, same

BASELINES = ["mean", "leave_one_out", "length_weighted"]


def answers(rewards, groups, dtype=torch.float64, **more):
    lengths = torch.arange(len(rewards))[:, None] % 4 + 1
    entries = {"token_mask": torch.arange(4) < lengths, "group_id": torch.tensor(groups), **more}
    return TensorDict({**entries, "next": {"reward": torch.tensor(rewards, dtype=dtype)}}, [len(rewards)])


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("scale", ["group", "batch", None])
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_equal_rewards_and_a_group_of_one_get_exactly_zero(baseline, scale, eps):
    batch = answers([0.7] * 7 + [2.5, 0.1, 0.4], [0] * 7 + [1, 2, 2], torch.float32)
    advantage = o.GroupAdvantage(baseline=baseline, scale=scale, eps=eps)(batch)["advantage"]
    assert advantage[:8].tolist() == [0] * 8
    assert advantage[8] < 0 < advantage[9]


@pytest.mark.parametrize("baseline", BASELINES)
def test_the_order_of_rows_does_not_matter(baseline):
    batch, order = (
        answers(torch.randn(9).tolist(), [5, -3, 5, 10**12, -3, 5, 5, 10**12, -3]),
        torch.randperm(9),
    )
    advantage = o.GroupAdvantage(baseline=baseline)
    same(advantage(batch[order])["advantage"], advantage(batch)["advantage"][order])


def test_groups_may_go_by_text():
    batch = answers([1, 10, 3, 20], [0] * 4).set("query", NonTensorStack(*"abab"))
    close(o.GroupAdvantage(scale=None, layout=o.Tokens(group_id="query"))(batch)["advantage"], [-1, -5, 1, 5])


ESTIMATORS = [
    o.GroupAdvantage(),
    o.GDPO({("next", "reward"): 1.0}),
    o.ReinforcePlusPlus(),
    o.FlagUniformGroups(),
]
ESTIMATORS += [o.GroupAdvantage(baseline="given", scale=None), o.TokenGAE(None, gamma=1.0, lmbda=1.0)]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda module: type(module).__name__)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_reward_is_an_error_unless_masked(estimator, bad):
    batch = answers([0, 1, bad, 3], [0] * 4, reward_baseline=torch.ones(4), state_value=torch.ones(4, 4))
    batch["collector", "mask"] = torch.tensor([False, True, True, True])
    with pytest.raises(ValueError, match=rf'"reward"\) is {bad} in row 2'):
        estimator(batch)
    batch["collector", "mask"][2] = False
    key = estimator.out_keys[0]
    same(estimator(batch)[key][[1, 3]], estimator(batch[[1, 3]])[key])
    assert not batch[key][[0, 2]].any()
    assert estimator(batch[:0])[key].shape[0] == 0


def test_flagged_and_empty_rows_still_count_in_the_baseline():
    batch = answers([1, 2, 6], [0] * 3, mask_sample=torch.tensor([True, False, False]))
    batch["token_mask"][1] = False
    close(o.GroupAdvantage(eps=0.0)(batch)["advantage"], f64([-2, -1, 3]) / math.sqrt(7))


def test_rewards_per_token_are_summed_and_a_trailing_one_is_kept():
    batch = answers([[1, 9, 9, 9], [2, 3, 9, 9]], [0, 0])
    close(o.GroupAdvantage(scale=None)(batch)["advantage"], [-2, 2])
    assert o.GroupAdvantage()(answers([[1], [2]], [0, 0]))["advantage"].shape == (2, 1)


def test_a_given_baseline_is_not_blown_up_by_a_spread_of_zero():
    batch = answers([1, 1, 0, 4], [0, 0, 1, 1], reward_baseline=f64([0.5, 0.5, 1, 1]))
    close(o.GroupAdvantage(baseline="given")(batch)["advantage"], [0.5, 0.5, -1 / 8**0.5, 3 / 8**0.5])


def test_gdpo_takes_rewards_by_key_or_by_column():
    rewards = torch.randn(6, 2).double() * f64([1, 100])
    batch = answers(rewards.tolist(), [0, 1] * 3, right=rewards[:, 0], short=rewards[:, 1])
    same(
        o.GDPO({"right": 1.0, "short": 0.5})(batch.copy())["advantage"],
        o.GDPO([1.0, 0.5])(batch)["advantage"],
    )


def test_uniform_groups_can_be_dropped():
    batch = answers(
        [1, 0.7, 0, 0.7, 5], [0, 1, 0, 1, 2], log_prob=torch.zeros(5, 4), old_log_prob=torch.zeros(5, 4)
    )
    o.FlagUniformGroups()(o.GroupAdvantage()(batch))
    assert batch["uniform_group"].tolist() == [False, True, False, True, True]
    out = o.dapo(None, filters=[o.Drop("uniform_group")])(batch)
    assert (out["num_uniform_group_filtered"], out["num_valid"]) == (3, 4)


def test_whitening_keeps_agents_apart():
    batch = TensorDict(
        agents=TensorDict(advantage=f64([[1, 10], [2, 30], [3, 50]]), batch_size=[3, 2]), batch_size=[3]
    )
    close(o.Whiten(layout=o.Agents())(batch)["agents", "advantage"], [[-1, -1], [0, 0], [1, 1]])


def test_whitening_a_team_advantage_uses_each_agents_own_steps():
    group = TensorDict(alive=f64([[1, 1], [1, 1], [1, 0]]), batch_size=[3, 2])
    batch = TensorDict(agents=group, advantage=f64([[1], [2], [3]]), batch_size=[3])
    close(
        o.Whiten(layout=o.Agents(mask="alive"))(batch)["agents", "advantage"],
        [[-1, -0.7071], [0, 0.7071], [1, 0]],
    )


@pytest.mark.parametrize("values", [[2.5], [0.7] * 7, [12345.678] * 13])
def test_whitening_one_value_or_equal_values_gives_zero(values):
    batch = batch_of(
        advantage=torch.tensor([*values, math.nan]), collector={"mask": f64([1] * len(values) + [0])}
    )
    assert not o.Whiten()(batch)["advantage"].any()


def test_whitening_row_advantages_counts_each_token():
    batch = answers([0] * 3, [0] * 3, advantage=f64([1, 4, -2]))
    tokens = f64([1, 4, 4, -2, -2, -2])
    close(o.Whiten(layout=o.Tokens())(batch)["advantage"], (f64([1, 4, -2]) - tokens.mean()) / tokens.std())


def test_whitening_zeroes_masked_rows():
    batch = answers([0] * 3, [0] * 3, advantage=f64([1, 4, math.nan]), collector={"mask": f64([1, 1, 0])})
    close(o.Whiten(layout=o.Tokens())(batch)["advantage"], f64([-2, 1, 0]) / 3**0.5)


def test_whitening_values_that_differ_only_in_their_last_bits():
    values = 1000 + torch.tensor([0.0, 1, 1, 0, 1, 1, 1]) * 2**-14
    found = o.Whiten()(batch_of(advantage=values))["advantage"]
    close(found.max() - found.min(), 2**-14 / (values.double().var() + 1e-8).sqrt())


def test_whitening_uneven_values_follows_the_formula():
    values = [1.0, 2.0, 4.0, 9.0, -6.0]  # a mean of 2, and squares about it that add up to 118
    found = o.Whiten()(batch_of(advantage=values))["advantage"]
    close(found, (f64(values) - 2) / math.sqrt(118 / 4 + 1e-8), 1e-12)


def test_whitening_counts_the_values_of_other_ranks(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: "cpu:gloo")
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x, group: x.mul_(2))  # an equal second rank
    found = o.Whiten(process_group=object())(batch_of(advantage=[1.0, 2, 6]))["advantage"]
    close(found, f64([-2, -1, 3]) / math.sqrt(28 / 5))


def test_whitening_many_large_equal_values_gives_zero():
    """At a few of these sizes, which depend on the processor, the variance rounds to below 0."""
    for size in range(4000, 12000, 37):
        assert not o.Whiten()(batch_of(advantage=torch.full((size,), 1e9 + 64)))["advantage"].any()


def test_the_smallest_groups_and_batches():
    pair = answers([1, 4], [0, 0])
    close(o.GroupAdvantage(baseline="leave_one_out", scale=None)(pair)["advantage"], [-3, 3])
    close(o.GroupAdvantage(scale="batch")(pair)["advantage"], [-0.7071, 0.7071])
    weighted = o.GroupAdvantage(baseline="length_weighted", scale=None)
    pair["token_mask"][1] = False
    close(weighted(pair)["advantage"], [0, 3])
    pair["token_mask"][0] = False
    close(weighted(pair)["advantage"], [-1.5, 1.5])


def test_equal_rewards_have_no_spread_over_the_batch_either():
    batch = answers([0.7] * 7, [0] * 7, torch.float32, reward_baseline=torch.full((7,), 0.2))
    close(o.GroupAdvantage(baseline="given", scale="batch")(batch)["advantage"], [0.5] * 7)


def test_a_reward_for_each_of_two_tokens_is_summed():
    batch = batch_of(
        token_mask=[[1, 1], [1, 0]], group_id=torch.zeros(2), next={"reward": f64([[1, 2], [7, 9]])}
    )
    close(o.GroupAdvantage(scale=None)(batch)["advantage"], [-2, 2])


def test_gdpo_computes_half_precision_rewards_in_float32():
    batch = answers([[0.1, 3], [0.7, 1], [0.2, 2]], [0] * 3, torch.bfloat16)
    assert o.GDPO([1.0, 0.5])(batch)["advantage"].dtype is torch.float32


def test_whitening_along_a_later_dimension_and_of_nothing():
    x, some = f64([[1, 2, 3], [10, 30, 50]]), torch.tensor([[True], [False]])
    found = whiten(x, Selection(some, x.shape), (1,), None)
    close(found[0], [-1, 0, 1])
    assert found.isfinite().all()
