import math

import pytest
import torch
from tensordict import TensorDict

import objectives as o
from tests.actors import build
from tests.tools import batch_of, close, f64, grad, policy_loss, same


def shifted(kind, tool, move):
    """One sample whose two heads have moved by these log-ratios since it was drawn."""
    setup = build(kind, drift=0)
    batch = setup.batch.reshape(-1)[:1].clone()
    keys = {key if isinstance(key, str) else key[-1]: key for key in batch.keys(True, True)}
    batch[keys["tool_log_prob"]] -= tool
    batch[keys["move_log_prob"]] -= f64(move) if batch[keys["move_log_prob"]].ndim == 2 else sum(move)
    out = o.ppo(setup.actor, None)(batch.set("advantage", f64([1.0])))
    return out, grad(out, *setup.actor.parameters())


@pytest.mark.parametrize("kind", ["composite", "nested", "autoregressive", "opaque"])
class TestJointFirst:
    def test_small_shifts_of_heads_add_up_to_a_clipped_ratio(self, kind):
        out, gradients = shifted(kind, 0.15, [0.04, 0.06])
        close(out["total"], -1.2)
        close(out["kl_approx"], -0.25)
        assert out["clip_fraction"] == 1
        assert not any(g.any() for g in gradients)

    def test_opposite_head_shifts_cancel_before_the_clip(self, kind):
        out, gradients = shifted(kind, 0.3, [-0.1, -0.2])
        close(out["total"], -1.0)
        assert out["clip_fraction"] == 0
        assert any(g.any() for g in gradients)


def test_a_head_without_a_stored_log_prob_is_named():
    setup = build("composite")
    with pytest.raises(KeyError, match=r'"move_log_prob" is not in the batch.*The head "move"'):
        o.ppo(setup.actor, None)(setup.batch.exclude("move_log_prob"))


@pytest.mark.parametrize(
    "key", ["log_prob", "old_log_prob", "advantage", "priority_weight", "mask_sample", "mask"]
)
@pytest.mark.parametrize("ones", [1, 2])
def test_trailing_ones_never_broadcast(key, ones):
    entries = {
        "log_prob": f64([1.1, 0.9, 1.0, 1.1]).log(),
        "old_log_prob": [0.0] * 4,
        "advantage": [2.0, -1, -1, 5],
    }
    batch = batch_of(**entries, priority_weight=[1.0] * 4, mask_sample=[0.0] * 4, mask=[1.0, 1, 1, 0])
    batch[key] = batch[key].reshape(4, *[1] * ones)
    out = o.ppo(None, None, layout=o.Steps(mask="mask"))(batch)
    close(out["total"], -0.1)
    assert all(value.shape == () for value in out.values())


def test_a_row_advantage_stays_with_its_row_when_rows_equal_tokens():
    batch = batch_of(log_prob=[[0.1, 0.1], [0.0, 0.0]], advantage=[1.0, 3.0], token_mask=[[1, 1], [1, 0]])
    close(o.grpo(None)(batch)["total"], -(2 * math.exp(0.1) + 3) / 3)


def test_each_agent_has_its_own_ratio():
    group = TensorDict(
        log_prob=f64([[0.1, -0.1]]), old_log_prob=f64([[0, 0]]), advantage=f64([[1, -1]]), batch_size=[1, 2]
    )
    close(o.mappo(None, None)(TensorDict(agents=group, batch_size=[1]))["total"], -0.1002)


def test_a_team_advantage_is_shared_also_when_steps_equal_agents():
    setup = build("agents")
    batch, team = setup.batch[:3], f64([[1.0], [-2.0], [0.5]])
    loss = o.mappo(setup.actor, setup.critic)
    copied = batch.copy().set(("agents", "advantage"), team[:, None].expand(3, 3, 1))
    same(loss(batch.exclude(("agents", "advantage")).set("advantage", team)), loss(copied))


@pytest.mark.parametrize("garbage", [math.nan, math.inf, -math.inf, 1e300])
def test_garbage_at_a_masked_step_reaches_neither_loss_nor_gradient(garbage):
    batch = batch_of(
        log_prob=[-1.0, -2, garbage], old_log_prob=[-1.0, -2, -math.inf], advantage=[1.0, 3, garbage]
    )
    out = policy_loss()(batch.set(("collector", "mask"), torch.tensor([True, True, False])))
    close(out["total"], -2)
    close(grad(out, batch["log_prob"]), [-0.5, -1.5, 0])


SURROGATES = [
    o.Clip(),
    o.Clip(None),
    o.Clip(dual=3.0, max_ratio=4.0),
    o.CISPO((None, None)),
    o.GMPO(None),
    o.SAPO(),
]


@pytest.mark.parametrize("surrogate", SURROGATES, ids=repr)
@pytest.mark.parametrize("key", ["log_prob", "old_log_prob", "advantage"])
def test_nan_at_a_valid_step_is_not_hidden(surrogate, key):
    entries = {
        "log_prob": [-1.0, -2],
        "old_log_prob": [-1.0, -2],
        "advantage": [1.0, -3],
        key: [1.0, math.nan],
    }
    assert policy_loss(surrogate)(batch_of(**entries))["total"].isnan()


@pytest.mark.parametrize(
    ("reduction", "length", "expected"),
    [
        ("mean", None, 11 / 3),
        ("sequence_mean", None, 4),
        ("sequence_sum", None, 5.5),
        ("sequence_sum", 10, 0.55),
    ],
)
@pytest.mark.parametrize("how", ["token_mask", "mask_sample", ("collector", "mask")])
def test_an_empty_or_dropped_row_leaves_the_denominator(reduction, length, expected, how):
    batch = batch_of(
        log_prob=[[0.0] * 2] * 3,
        advantage=[[-2.0, -4], [-9, -9], [-5, -7]],
        token_mask=[[1, 1], [1, 1], [1, 0]],
    )
    batch[how] = {"token_mask": f64([[1, 1], [0, 0], [1, 0]]), "mask_sample": f64([0, 1, 0])}.get(
        how, f64([1, 0, 1])
    )
    filters = [o.Drop("mask_sample", required=False)]
    out = policy_loss(layout=o.Tokens(), reduction=reduction, length=length, filters=filters)(batch)
    close(out["total"], expected)
    assert out["num_valid"] == 3


@pytest.mark.parametrize("surrogate", SURROGATES, ids=repr)
@pytest.mark.parametrize("ratio", ["action", "sequence"])
def test_a_huge_log_ratio_stays_finite_in_float32(surrogate, ratio):
    log_prob = torch.tensor([[100.0, 100], [100, 100], [100, -100], [-100, -100]], requires_grad=True)
    batch = batch_of(log_prob=log_prob, advantage=torch.tensor([1.0, -1, 0, 1]), token_mask=torch.ones(4, 2))
    out = o.Objective(None, terms=[o.PolicyTerm(surrogate, ratio=ratio)], layout=o.Tokens())(batch)
    assert all(value.isfinite() for value in out.values())
    assert grad(out, log_prob).isfinite().all()


def test_a_huge_ratio_is_clipped_with_no_gradient():
    batch = batch_of(log_prob=torch.tensor([100.0], requires_grad=True), advantage=torch.ones(1))
    out = policy_loss()(batch)
    close(out["total"], -1.2)
    assert grad(out, batch["log_prob"]) == 0


def test_autocast_does_not_round_the_log_probs():
    batch = batch_of(
        log_prob=torch.tensor([-10.0]), old_log_prob=torch.tensor([-10.03]), advantage=torch.ones(1)
    )
    with torch.autocast("cpu", torch.bfloat16):
        close(policy_loss()(batch)["total"], -1.0305)


def test_stored_entries_are_constants():
    setup = build("composite")
    setup.batch.update({"ref_log_prob": -torch.rand(11).double(), "priority_weight": torch.rand(11).double()})
    keys = [
        "advantage",
        "value_target",
        "state_value",
        "tool_log_prob",
        "move_log_prob",
        "move",
        "ref_log_prob",
    ]
    keys += ["priority_weight", ("params", "tool", "logits"), ("params", "move", "loc")]
    stored = [setup.batch[key].detach().requires_grad_() for key in keys]
    terms = [o.PolicyTerm(o.Clip()), o.ValueTerm(setup.critic, clip=0.01), o.KLTerm(o.KL(0.1), name="ref")]
    terms.append(o.KLTerm(o.KL(0.1, estimator="exact"), against="old"))
    out = o.Objective(setup.actor, terms=terms)(setup.batch.update(dict(zip(keys, stored, strict=True))))
    assert torch.autograd.grad(out["total"], stored, allow_unused=True) == (None,) * len(keys)
    assert [key for key, value in out.items() if value.requires_grad] == [
        "total",
        "loss_objective",
        "loss_critic",
        "loss_ref",
        "loss_kl",
    ]


def test_replay_weights_multiply_the_terms_and_not_the_denominator():
    batch = batch_of(log_prob=[0.0, 0], advantage=[-1.0, -3], priority_weight=[1.0, 0.5])
    close(policy_loss()(batch)["total"], 1.25)
    close(policy_loss(layout=o.Steps(weight=None))(batch)["total"], 2)


def test_replay_weights_reach_every_term():
    setup = build("composite")
    loss = o.ppo(setup.actor, setup.critic, entropy_coef=0.1, kl=o.KL(0.2))
    plain, tripled = loss(setup.batch), loss(setup.batch.set("priority_weight", torch.full((11,), 3.0)))
    for key in loss.out_keys:
        same(tripled[key], plain[key] * (3 if key.startswith(("loss", "total")) else 1))


def test_reinforce_needs_no_old_log_prob():
    batch = batch_of(log_prob=[-1.0, -2], advantage=[2.0, 3])
    out = policy_loss(o.Reinforce())(batch.exclude("old_log_prob"))
    close(out["total"], 4)
    assert "kl_approx" not in out
    close(policy_loss(o.Reinforce())(batch)["kl_approx"], 1.5)


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    batch = batch_of(log_prob=[[math.log(9.0), math.log(0.1), 0]], advantage=[3.0], token_mask=[[1, 1, 1]])
    out = o.cispo(None)(batch)
    close(grad(out, batch["log_prob"]), [[-5.0, -0.1, -1]])
    close(out["clip_fraction"], 1 / 3)


def test_gmpo_reports_log_ratios_beyond_either_side():
    batch = batch_of(log_prob=[[0.5, -0.3, 0.1, -0.1, 0]], advantage=[1.0], token_mask=[[1] * 5])
    out = policy_loss(o.GMPO((0.2, 0.4)), layout=o.Tokens())(batch)
    close(out["total"], -math.exp(0.1 / 5))
    close(out["clip_fraction"], 0.4)


@pytest.mark.parametrize(
    ("level", "weights"), [("action", [0.2, 0.4]), ("sequence", [0.6, 0.6]), ("geometric", [0.3, 0.3])]
)
def test_correction_weights_at_each_level(level, weights):
    batch = batch_of(
        log_prob=[[0.0] * 3], generation_log_prob=[[-0.2, -0.4, 9]], advantage=[1.0], token_mask=[[1, 1, 0]]
    )
    out = o.grpo(None, correction=o.Correction(level=level))(batch)
    close(grad(out, batch["log_prob"])[0, :2], -f64(weights).exp() / 2)


@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_correction_does_not_hide_a_nan(mode):
    batch = batch_of(log_prob=[[0.0]], generation_log_prob=[[math.nan]], advantage=[1.0], token_mask=[[1]])
    assert o.grpo(None, correction=o.Correction(mode=mode, min_weight=0.5, max_weight=2.0))(batch)[
        "total"
    ].isnan()


def test_a_sequence_correction_of_a_long_answer_stays_finite():
    ones = torch.ones(1, 50)
    batch = batch_of(log_prob=0 * ones, generation_log_prob=-19 * ones, advantage=ones, token_mask=ones)
    close(o.grpo(None, correction=o.Correction(level="sequence"))(batch)["total"].neg().log(), 20)


def test_sapo_has_a_temperature_for_each_sign():
    out = policy_loss(o.SAPO(tau_pos=2.0, tau_neg=0.5))(
        batch_of(log_prob=f64([1.5, 0.6]).log(), advantage=[1.0, -3])
    )
    close(out["total"], -(2 * f64(1.0).sigmoid() - 24 * f64(-0.2).sigmoid()) / 2)
    assert out["clip_fraction"] == 0


@pytest.mark.parametrize("scheduled", [(True, True), (True, False), (False, True)])
def test_scheduled_bounds_act_as_numbers_do(scheduled):
    below, above = (f64(x) if tensor else x for x, tensor in zip((0.1, 0.3), scheduled, strict=True))
    batch = batch_of(log_prob=f64([0.5, 2.0]).log(), advantage=[-1.0, 2])
    for eps, gain in (((below, above), -0.9 + 2.6), ((below, None), -0.9 + 4), ((None, above), -0.5 + 2.6)):
        close(policy_loss(o.Clip(eps))(batch)["total"], -gain / 2)


def test_a_bound_in_half_precision_is_not_rounded_into_one():
    batch = batch_of(log_prob=f64([0.5, 2.0]).log(), advantage=[-1.0, 2])
    eps = torch.tensor(2**-12).bfloat16()
    close(policy_loss(o.Clip(eps))(batch)["total"], ((1 - 2**-12) - 2 * (1 + 2**-12)) / 2)


def test_ess_of_small_ratios():
    close(policy_loss()(batch_of(log_prob=f64([0.01, 0.03]).log(), advantage=[1.0, 1]))["ESS"], 0.8)


def test_a_correction_of_an_impossible_token_stays_finite():
    batch = batch_of(log_prob=[[0.0]], generation_log_prob=[[-math.inf]], advantage=[1.0], token_mask=[[1]])
    close(o.grpo(None, correction=o.Correction())(batch)["total"].neg().log(), 20)


def test_max_ratio_bounds_the_loss_of_a_negative_advantage():
    close(policy_loss(o.Clip(max_ratio=3.0))(batch_of(log_prob=[2.0], advantage=[-2.0]))["total"], 6)


def test_a_surrogate_that_reduces_is_refused():
    with pytest.raises(ValueError, match="never reduce"):
        policy_loss(lambda step: o.Surrogate(step.ratio.mean()))(
            batch_of(log_prob=[0.0, 0], advantage=[1.0, 1])
        )


@pytest.mark.parametrize("name", ["ESS", "loss_x", "total", "num_valid"])
def test_a_metric_cannot_take_a_name_that_means_something_else(name):
    loss = policy_loss(filters=[lambda view, valid: o.FilterOutput(None, {name: o.Sum(torch.ones(1))})])
    with pytest.raises(ValueError, match=f'"{name}" is taken'):
        loss(batch_of(log_prob=[0.0], advantage=[1.0]))


def test_a_team_advantage_reaches_a_term_with_one_number_per_agent():
    setup = build("agents")
    batch, seen = setup.batch.exclude(("agents", "advantage")).set("advantage", torch.ones(7)), []
    term = o.PolicyTerm(lambda step: seen.append(step.advantage.shape) or o.Surrogate(step.ratio))
    o.Objective(setup.actor, terms=[term], layout=o.Agents())(batch)
    assert seen == [(7, 3)]
