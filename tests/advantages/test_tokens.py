import math

import pytest
import torch

import objectives as o
from tests.actors import build_tokens
from tests.tools import batch_of, close, f64, same


@pytest.mark.parametrize("hole", [7.0, math.nan])
@pytest.mark.parametrize("per_token", [True, False])
def test_tool_output_is_skipped_and_the_reward_goes_to_the_last_chosen_token(hole, per_token):
    reward = f64([[0, 0, 0, math.nan, 1, hole]] if per_token else [1])
    batch = batch_of(
        token_mask=[[1, 1, 0, 0, 1, 0]],
        state_value=[[0.2, 0.4, hole, hole, 0.6, hole]],
        next={"reward": reward},
    )
    o.TokenGAE(None, gamma=0.9, lmbda=0.5)(batch)
    close(batch["advantage"], [[0.304, 0.32, 0, 0, 0.4, 0]])
    close(batch["value_target"], [[0.504, 0.72, 0, 0, 1, 0]])


def test_reinforce_plus_plus_discounts_rewards_per_token_and_a_baseline_at_the_end():
    rewards = f64([[0.5, 0.5, 2, 4], [0, 1, 9, 9]])
    batch = batch_of(
        token_mask=[[1, 0, 1, 1], [1, 1, 0, 0]], group_id=torch.zeros(2), next={"reward": rewards}
    )
    close(o.ReinforcePlusPlus(gamma=0.5)(batch)["value_target"], [[3, 0, 4, 4], [0.5, 1, 0, 0]])
    close(
        o.ReinforcePlusPlus(gamma=0.5, baseline="mean")(batch)["value_target"],
        [[2, 0, 2, 0], [-1.5, -3, 0, 0]],
    )


@pytest.mark.parametrize(
    "estimator",
    [
        o.TokenGAE(None, gamma=0.9, lmbda=o.LengthAdaptive(0.7), kl=o.KL(0.1)),
        o.ReinforcePlusPlus(gamma=0.9, baseline="mean", kl=o.KL(0.1)),
    ],
    ids=["TokenGAE", "ReinforcePlusPlus"],
)
def test_nan_outside_the_chosen_tokens_changes_nothing(estimator):
    batch = build_tokens().batch
    spoilt = batch.clone()
    for key in ("state_value", "old_log_prob", "ref_log_prob"):
        spoilt[key][~batch["token_mask"]] = math.nan
    same(
        estimator(spoilt).select("advantage", "value_target"),
        estimator(batch).select("advantage", "value_target"),
    )


def test_ppo_with_a_token_critic():
    setup = build_tokens()
    batch, chosen = setup.batch, setup.batch["token_mask"]
    value = setup.critic(batch.copy())["state_value"]
    o.TokenGAE(setup.critic, gamma=1.0, lmbda=1.0)(batch)
    error = (batch["next", "reward"][:, None] - value)[chosen]
    same(batch["advantage"][chosen], error)
    assert not batch["advantage"].requires_grad
    out = o.ppo(setup.actor, setup.critic, value_clip=0.2, layout=o.Tokens())(batch)
    same(out["loss_critic"], error.square().mean() / 2)


def test_the_length_adaptive_lambda_of_a_short_answer_is_zero():
    close(o.LengthAdaptive(0.25)(f64([1, 4, 8])), [0, 0, 0.5])


def test_a_token_critics_values_are_stored_as_zero_where_nothing_was_chosen():
    setup = build_tokens()
    batch = o.TokenGAE(setup.critic, gamma=1.0, lmbda=1.0)(setup.batch)
    assert torch.equal(batch["state_value"] != 0, batch["token_mask"])
