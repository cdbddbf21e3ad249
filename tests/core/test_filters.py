import math

import pytest
import torch

import objectives as o
from tests.actors import build, build_tokens
from tests.tools import batch_of, close, f64, grad, same


def test_a_flagged_sample_gives_no_gradient_through_any_term_and_is_counted():
    setup = build_tokens()
    batch = setup.actor(setup.batch)
    batch["next", "mask_sample"] = torch.tensor([1, 0, 0, 1, 0, 1, 1, 0, 0]).bool()[:, None]
    batch["collector", "mask"] = torch.arange(9) != 6
    out = o.ppo(None, None, clip=None, entropy_coef=0.1, kl=o.KL(0.1), layout=o.Tokens())(batch)
    for gradient in grad(out, batch["log_prob"], batch["entropy"]):
        assert gradient.any(1).tolist() == [False, True, True, False, True, False, False, True, True]
    assert out["num_mask_sample_filtered"] == 2  # row 3 has no token, and row 6 is padding


def test_the_flag_under_next_wins_over_the_one_that_the_previous_step_left():
    batch = batch_of(
        log_prob=[0.0] * 3, advantage=[1.0, 2, 6], mask_sample=[0, 1, 0], next={"mask_sample": f64([1, 0, 0])}
    )
    close(o.ppo(None, None)(batch)["total"], -4)


def test_a_flag_counts_agents_when_it_is_per_agent_and_steps_when_it_is_the_teams():
    setup = build("agents")
    loss, team = o.mappo(setup.actor, setup.critic), torch.arange(7) < 2
    shared = loss(setup.batch.copy().set(("next", "mask_sample"), team[:, None]))
    each = loss(setup.batch.set(("next", "agents", "mask_sample"), team[:, None].expand(7, 3)))
    assert (shared.pop("num_mask_sample_filtered"), each.pop("num_mask_sample_filtered")) == (2, 6)
    same(shared, each)


def test_the_collectors_mask_and_a_mask_per_agent_combine():
    setup = build("agents_masked")
    batch = setup.batch.set(("collector", "mask"), torch.arange(7) < 4)
    layout = o.Agents(mask=[("collector", "mask"), "alive"])
    assert o.mappo(setup.actor, None, layout=layout)(batch)["num_valid"] == batch["agents", "alive"][:4].sum()


def test_a_preset_takes_the_users_own_drop_of_the_flag():
    assert o.grpo(None, filters=[o.LogProbError(None), o.Drop("mask_sample")]).filters == (
        o.Drop("mask_sample"),
        o.LogProbError(None),
    )


def errors(*gaps, **more):
    return batch_of(
        log_prob=[[0.0]] * len(gaps),
        generation_log_prob=[[g] for g in gaps],
        advantage=[1.0] * len(gaps),
        token_mask=[[1]] * len(gaps),
        **more,
    )


def test_log_prob_error_keeps_a_sequence_at_the_threshold_and_survives_extremes():
    out = o.grpo(None, filters=[o.LogProbError(1.0)])(
        errors(0, -math.inf, 500, next={"reward": f64([1, 1, 0.5])})
    )
    assert (out["num_valid"], out["num_masked_seqs"], out["masked_correct_pct"]) == (1, 2, 0.5)
    close(out["max_seq_mult_prob_error"].log(), 20)


def test_log_prob_error_shows_a_nan_and_needs_no_reward_to_measure():
    assert o.grpo(None, filters=[o.LogProbError(None)])(errors(0, math.nan))[
        "max_seq_mult_prob_error"
    ].isnan()


def test_on_policy_does_not_reach_the_filters():
    terms = [o.PolicyTerm(o.Clip(), ratio="on_policy")]
    batch = errors(-1.0).set("log_prob", f64([[-1.0]]))
    out = o.Objective(None, terms=terms, filters=[o.LogProbError(None)], layout=o.Tokens())(batch)
    close(out["mean_seq_mult_prob_error"], math.e)


@pytest.mark.parametrize("key", ["generation_log_prob", "old_log_prob"])
def test_a_row_whose_error_is_nan_is_dropped_and_counted(key):
    zeros = [[0.0, 0.0]] * 3
    batch = batch_of(log_prob=zeros, generation_log_prob=zeros, advantage=[7.0, 1.0, 3.0])
    batch.update({"token_mask": torch.tensor([[1, 1], [1, 0], [1, 1]]), "next": {"reward": torch.ones(3)}})
    batch[key][:2, 1] = torch.nan  # in the second row it is on padding
    out = o.grpo(None, correction=o.Correction(), filters=[o.LogProbError(2.0)])(batch)
    assert (out["num_masked_seqs"], out["num_valid"], out["max_seq_mult_prob_error_after_mask"]) == (1, 3, 1)
    close(out["total"], -7 / 3)
    close(grad(out, batch["log_prob"]), [[0, 0], [-1 / 3, 0], [-1, -1]])
