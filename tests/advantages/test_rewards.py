"""Rewards that lie on a tool's output, that are missing, or that a penalty lowers."""

import contextlib
import math

import pytest
import torch
from tensordict import TensorDict

import objectives as o
from objectives.testing import check_laws
from tests.actors import build_tokens
from tests.advantages.test_groups import BASELINES, answers
from tests.tools import batch_of, close, f64, same

NAN = math.nan


def turns(rewards):
    """Padding, prompt, two turns with a tool's output after each, and padding; then a single turn."""
    batch = batch_of(
        attention_mask=[[0, 1, 1, 1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0, 0, 0]],
        token_mask=[[0, 0, 1, 1, 0, 0, 1, 0, 0], [0, 0, 1, 1, 0, 0, 0, 0, 0]],
        state_value=torch.linspace(0, 1, 18).double().reshape(2, 9),
        group_id=torch.zeros(2),
    )
    return batch.set(("next", "reward"), f64([rewards, [0, 0, 0, 6, 0, 0, 0, 0, 0]]))


ON_TOOLS, CREDITED = [9, 9, 0, 1, 2, 0.5, 0.5, 2, 9], [0, 0, 0, 3.5, 0, 0, 2.5, 0, 0]
MODULES = {
    "TokenGAE": o.TokenGAE(None, gamma=0.9, lmbda=0.5),
    "ReinforcePlusPlus": o.ReinforcePlusPlus(gamma=0.5),
    "with a baseline": o.ReinforcePlusPlus(gamma=0.5, baseline="mean"),
    "GroupAdvantage": o.GroupAdvantage(scale=None),
    "GDPO": o.GDPO({("next", "reward"): 1.0}),
    "FlagUniformGroups": o.FlagUniformGroups(),
    "after a penalty": torch.nn.Sequential(o.OverlongPenalty(4, 2), o.GroupAdvantage(scale=None)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_reward_on_tool_output_goes_to_the_last_chosen_token_before_it(name):
    found, wanted = (MODULES[name](turns(rewards)).exclude("next") for rewards in (ON_TOOLS, CREDITED))
    same(found, wanted)


def test_the_return_holds_a_tools_reward_at_no_cost_in_discount():
    close(
        o.ReinforcePlusPlus(gamma=0.5)(turns(ON_TOOLS))["value_target"][0],
        [0, 0, 2.375, 4.75, 0, 0, 2.5, 0, 0],
    )


def test_without_an_attention_mask_what_follows_the_last_turn_is_padding():
    batch = turns(ON_TOOLS).exclude("attention_mask")
    close(o.GroupAdvantage(scale=None)(batch)["advantage"], [-1, 1])


@pytest.mark.parametrize(
    ("column", "masked", "lost"),
    [(1, True, True), (4, True, False), (7, True, False), (8, True, True), (7, False, True)],
)
def test_a_reward_that_would_be_lost_is_refused_and_found_by_the_audit(column, masked, lost):
    batch = turns([float(each == column) for each in range(9)])
    batch = batch if masked else batch.exclude("attention_mask")
    for module in (
        o.ReinforcePlusPlus(),
        o.GroupAdvantage(),
        o.GDPO({("next", "reward"): 1}),
        o.OverlongPenalty(9, 8),
    ):
        with (
            pytest.raises(ValueError, match="on padding or on the prompt")
            if lost
            else contextlib.nullcontext()
        ):
            module(batch.clone())
    batch["advantage"] = torch.ones(2).double()
    batch["old_log_prob"] = batch["log_prob"] = -torch.ones(2, 9).double()
    assert ("lost_reward" in [finding.check for finding in o.audit(o.grpo(None), batch).findings]) == lost


@pytest.mark.compiles
def test_a_filter_sees_a_tools_reward_and_keeps_the_laws():
    setup = build_tokens()
    batch, loss = setup.batch, o.grpo(setup.actor, filters=[o.LogProbError(1.0)])
    unchosen = batch["attention_mask"] & ~batch["token_mask"]
    on_tools = unchosen & (batch["token_mask"].cumsum(1) > 0)
    batch["next", "reward"] = (on_tools & (on_tools.cumsum(1) == 1)) + 5.0 * (unchosen & ~on_tools).double()
    assert on_tools.any()
    close(loss(batch)["masked_correct_pct"], on_tools.any(1).sum() / batch["token_mask"].any(1).sum())
    report = check_laws(loss, batch, laws=[2, 3, 5, 11, 14])
    assert report.ok, report


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("scale", ["group", "batch", None])
def test_a_missing_reward_is_out_of_its_own_component_only(baseline, scale):
    rewards = f64(
        [[1, NAN, NAN], [0, 3, NAN], [NAN, 7, NAN], [4, 2, NAN], [2, NAN, NAN], [5, NAN, NAN], [9, 1, NAN]]
    )
    groups, weights, options = [0, 0, 0, 0, 1, 1, 2], [1.0, 0.3, 2.0], {"baseline": baseline, "scale": scale}
    total = 0
    for weight, column in zip(weights[:2], rewards.T, strict=False):
        alone = answers(column.tolist(), groups, collector={"mask": ~column.isnan()})
        total = total + weight * o.GroupAdvantage(**options)(alone)["advantage"]
    batch = answers(rewards.tolist(), groups, **dict(zip("abc", rewards.T, strict=True)))
    for given in (weights, dict(zip("abc", weights, strict=True))):
        close(o.GDPO(given, **options)(batch)["advantage"], (total - total.mean()) / total.std(), 1e-7)


@pytest.mark.parametrize(("row", "usable"), [([NAN, 1], True), ([NAN, NAN], False), ([math.inf, 1], False)])
def test_a_sample_needs_one_finite_reward_and_the_audit_agrees(row, usable):
    constants = {key: -torch.ones(3, 4).double() for key in ("log_prob", "old_log_prob", "advantage")}
    batch = answers([[0, 2], row, [1, 3]], [0] * 3, **constants)
    assert (
        "non_finite" not in [finding.check for finding in o.audit(o.grpo(None), batch).findings]
    ) == usable
    if not usable:
        with pytest.raises(ValueError, match="in row 1"):
            o.GDPO([1.0, 1.0])(batch)


@pytest.mark.parametrize(
    "reward", [torch.ones(2, dtype=torch.bool), torch.ones(2, 1), torch.ones(2).double()]
)
def test_the_overlong_penalty_counts_chosen_tokens_and_charges_once(reward):
    batch, penalty = turns(CREDITED).set(("next", "reward"), reward), o.OverlongPenalty(5, 4)
    for _ in range(2):
        close(penalty(batch)["next", "reward"], [0.5, 0.75])
    assert batch["next", "reward"].shape == reward.shape
    assert (reward == 1).all()
    penalty.factor = 2.0
    close(penalty(batch[[1, 0]])["next", "reward"], [0.5, 0])


def test_a_reward_per_token_pays_the_penalty_at_the_last_chosen_one():
    close(o.OverlongPenalty(5, 4)(turns(ON_TOOLS))["next", "reward"][0], [9, 9, 0, 1, 2, 0.5, 0, 2, 9])


def test_a_reward_that_changed_after_the_penalty_is_refused_until_its_record_goes():
    penalty = o.OverlongPenalty(5, 4)
    batch = penalty(turns(CREDITED).set(("next", "reward"), f64([1, 1])))
    batch["next", "reward"] += 1
    with pytest.raises(ValueError, match=r"has changed.*reward_unpenalised"):
        penalty(batch)
    close(penalty(batch.exclude(("next", "reward_unpenalised")))["next", "reward"], [1, 1.5])


@pytest.mark.parametrize("sizes", [(4, 5), (4, 0), (0, 0)])
def test_the_buffer_must_lie_within_the_limit(sizes):
    with pytest.raises(ValueError, match=r"buffer|max_length"):
        o.OverlongPenalty(*sizes)


def test_a_score_that_is_added_to_the_last_column_of_padded_rows_is_refused():
    chosen = torch.arange(6) < torch.tensor([[6], [3]])
    reward = -0.1 * chosen
    reward[:, -1] += 1
    batch = TensorDict(token_mask=chosen, group_id=[0, 0], next={"reward": reward}, batch_size=[2])
    with pytest.raises(ValueError, match=r"In 1 rows \(first 1\)"):
        o.GroupAdvantage()(batch)
