import copy
import math

import pytest
import torch
import torch.distributions as D

import objectives as o
from tests.actors import build
from tests.tools import batch_of, close, f64, fixed_actor, grad, same

FORMULAS = {"k1": lambda d: -d, "k2": lambda d: d * d / 2, "k3": lambda d: d.exp() - 1 - d, "abs": abs}


def test_k3_does_not_overflow_before_its_clamp():
    for clamps in ({}, {"input_clamp": None}, {"input_clamp": None, "output_clamp": None}):
        live = torch.tensor([-101.0, -1.5], requires_grad=True)
        value = o.KL(1.0, **clamps)(live, torch.tensor([-1.0, -1.0]))
        (gradient,) = torch.autograd.grad(value.sum(), live)
        assert value.isfinite().all()
        close(value[1], 0.1487)
        close(gradient, [0, -0.6487])


def test_without_clamps_k3_grows_linearly_where_the_reference_is_unlikely():
    close(o.KL(1.0, input_clamp=None, output_clamp=None)(f64([0.0]), f64([-100.0])), [99.0])


@pytest.mark.parametrize(
    ("estimator", "weighted", "expected"),
    [("k3", True, 0.2218), ("k1", True, 0.2218), ("k2", False, 0.2218), ("k1", False, 0), ("k3", False, 0.3)],
)
def test_kl_gradients_of_the_worked_example(estimator, weighted, expected):
    logits = f64([0.8, 0.2]).log().requires_grad_()
    live = logits.log_softmax(0)
    batch = batch_of(
        log_prob=live, old_log_prob=live, ref_log_prob=f64([0.5, 0.5]).log(), priority_weight=[1.6, 0.4]
    )
    out = o.Objective(None, terms=[o.KLTerm(o.KL(1.0, estimator=estimator), weighted=weighted)])(batch)
    close(grad(out, logits), [expected, -expected])


@pytest.mark.parametrize("estimator", ["k1", "k3"])
@pytest.mark.parametrize("against", ["reference", "old"])
def test_weighted_kl_has_the_value_and_gradient_of_the_enumerated_kl_off_policy(estimator, against):
    logits = torch.randn(6, dtype=torch.float64, requires_grad=True)
    live, (old, ref) = logits.log_softmax(0), torch.randn(2, 6).double().log_softmax(1)
    exact = (live.exp() * (live - (ref if against == "reference" else old))).sum()
    # Every token once, weighted by how often the old policy draws it.
    rows = {"log_prob": live, "old_log_prob": old, "ref_log_prob": ref, "priority_weight": 6 * old.exp()}
    batch = batch_of(**{key: value[:, None] for key, value in rows.items()}, token_mask=torch.ones(6, 1))
    term = o.KLTerm(o.KL(1.0, estimator=estimator, output_clamp=None), against=against, weighted=True)
    out = o.Objective(None, terms=[term], layout=o.Tokens())(batch)
    same(out["total"], exact)
    same(torch.autograd.grad(exact, logits, retain_graph=True)[0], grad(out, logits))


def test_against_old_puts_the_old_policy_first():
    batch = batch_of(log_prob=[-1.0, -3], old_log_prob=[-1.5, -1], advantage=[1.0, 2])
    out = o.ppo(None, None, clip=None, kl=o.KL(0.3, estimator="k1"))(batch)
    close(out["kl"], 0.75)
    close(out["total"], -(math.exp(0.5) + 2 * math.exp(-2)) / 2 + 0.3 * 0.75)


def test_the_coefficient_adapts_only_in_update_and_survives_saving():
    actor, _ = fixed_actor(D.Normal, loc=f64(0.5), scale=f64(1.0))
    batch = batch_of(
        observation=[0.0], action=[0.3], action_log_prob=[-1.0], loc=[0.0], scale=[1.0], advantage=[1.0]
    )

    def make():
        kl = o.KL(0.1, estimator="exact", adapt=o.Band(0.01))
        return o.ppo(actor, None, kl=kl), kl

    loss, kl = make()
    outs = [loss(batch) for _ in range(4)]
    kl.update(outs[-1]["kl"])
    for out in outs:
        close(out["kl"], 0.125)
        close(out["kl_coef"], 0.1)
    outs[0]["total"].backward()
    fresh, fresh_kl = make()
    fresh.load_state_dict(loss.state_dict())
    close(fresh_kl.coef, 0.15, 1e-15)


@pytest.mark.parametrize(("measured", "factor"), [(0.021, 1.5), (0.02, 1), (0.005, 1), (0.0049, 0.5)])
def test_band(measured, factor):
    kl = o.KL(0.2, adapt=o.Band(0.01))
    kl.update(measured)
    close(kl.coef, 0.2 * factor, 1e-15)


@pytest.mark.parametrize(
    ("measured", "steps", "factor"), [(6.6, 100, 1.01), (60, 100, 1.02), (0, 1, 0.9998), (0, 9e9, 0.8)]
)
def test_proportional(measured, steps, factor):
    kl = o.KL(0.2, adapt=o.Proportional(6.0, 1000))
    kl.update(measured, steps=steps)
    close(kl.coef, 0.2 * factor, 1e-15)


@pytest.mark.parametrize("measured", [math.nan, torch.tensor(math.inf)])
def test_a_non_finite_measurement_is_ignored_with_a_warning(measured):
    kl = o.KL(0.2, adapt=o.Band(0.01))
    with pytest.warns(UserWarning, match="stays as it is"):
        kl.update(measured)
    assert kl.coef == 0.2


def test_the_coefficient_follows_moves_but_is_never_downcast():
    loss = o.ppo(None, None, kl=(kl := o.KL(0.1))).bfloat16()
    assert kl.coef.item() == 0.1
    assert copy.deepcopy(loss).to("meta").terms["kl"].kl.coef.is_meta


def test_a_scheduled_coefficient_is_followed_and_an_adaptive_one_is_a_copy():
    coef = torch.tensor(0.25)
    followed, adaptive = o.KL(coef).double().to("meta"), o.KL(coef, adapt=o.Band(0.01))
    adaptive.update(1.0)
    assert coef == 0.25
    coef.fill_(0.5)
    assert (followed.coef, adaptive.coef) == (0.5, 0.375)


def test_without_a_kl_ppo_needs_no_stored_parameters_and_reports_none():
    setup = build("composite")
    bare = setup.batch.exclude("params")
    assert not {"kl", "kl_coef", "loss_kl", "entropy"} & set(o.ppo(setup.actor, setup.critic)(bare).keys())
    assert o.ppo(setup.actor, None, kl=o.KL(0.1))(bare)["kl"] > 0
    with pytest.raises(KeyError, match=r'\("params", "tool", "logits"\) is not in the batch.*exact KL'):
        o.ppo(setup.actor, None, kl=o.KL(0.1, estimator="exact"))(bare)


@pytest.mark.parametrize("estimator", FORMULAS)
@pytest.mark.parametrize(
    ("input_clamp", "output_clamp"), [(0.5, None), (None, 0.3), (1.5, 0.9), (None, None)]
)
class TestOneKL:
    """The divergence differs at each position, and passes the default clamps too."""

    @pytest.fixture
    def case(self, estimator, input_clamp, output_clamp):
        gaps = f64([[0.1, -2.0, 0.8, -25.0, 9], [3.0, -0.4, 9, 1.2, -0.9]])
        chosen = f64([[1, 1, 1, 1, 0], [1, 1, 0, 1, 1]])
        old = -torch.rand(2, 5).double()
        batch = batch_of(log_prob=old, old_log_prob=old, ref_log_prob=old + gaps, token_mask=chosen)
        batch.update({"state_value": 0 * old, "advantage": 0 * old, "next": {"reward": f64([0, 0])}})
        d = gaps.clamp(-(input_clamp or 99), input_clamp or 99)
        paid = 0.3 * FORMULAS[estimator](d).clamp(-(output_clamp or 999), output_clamp or 999) * chosen
        kl = o.KL(0.3, estimator=estimator, input_clamp=input_clamp, output_clamp=output_clamp)
        return kl, batch, paid, chosen > 0

    def test_in_the_loss(self, case):
        kl, batch, paid, chosen = case
        same(o.grpo(None, kl=kl)(batch)["loss_kl"], paid[chosen].mean(), 1e-8)

    def test_in_the_reward_of_token_gae(self, case):
        kl, batch, paid, _ = case
        same(o.TokenGAE(None, gamma=1.0, lmbda=0.0, kl=kl)(batch)["advantage"], -paid, 1e-8)

    @pytest.mark.parametrize("to_go", [True, False])
    def test_in_the_reward_of_reinforce_plus_plus(self, case, to_go):
        kl, batch, paid, chosen = case
        returns = -(paid.flip(1).cumsum(1).flip(1) if to_go else paid)[chosen]
        found = o.ReinforcePlusPlus(kl=kl, kl_to_go=to_go)(batch)["advantage"][chosen]
        same(found, (returns - returns.mean()) / (returns.var() + 1e-8).sqrt(), 1e-8)


def test_an_update_reaches_the_reward_side():
    kl = o.KL(0.2, estimator="k1", adapt=o.Band(0.01))
    advantage = o.TokenGAE(None, gamma=1.0, lmbda=1.0, kl=kl)
    kl.update(1.0)
    batch = batch_of(
        log_prob=[[0.0]],
        ref_log_prob=[[-2.0]],
        state_value=[[0.0]],
        token_mask=[[1]],
        next={"reward": f64([1])},
    )
    close(advantage(batch)["advantage"], [[1 - 0.3 * 2]])


def test_half_precision_log_probs_are_subtracted_in_float32():
    a, b = (
        torch.tensor([-0.01, -9.0], dtype=torch.bfloat16),
        torch.tensor([-9.0, -0.01], dtype=torch.bfloat16),
    )
    same(o.KL(1.0, estimator="k1")(a, b), a.float() - b.float(), 0)


@pytest.mark.parametrize(("against", "key"), [("old", "old_kl"), ("reference", "ref_kl")])
def test_without_an_actor_the_batch_holds_the_exact_kl(against, key):
    live = f64([1.0, 30.0, math.nan], grad=True)
    batch = batch_of(log_prob=[0.0] * 3, collector={"mask": ~live.isnan()}, **{key: live})
    loss = o.Objective(None, terms=[o.KLTerm(o.KL(0.2, estimator="exact"), against=against)])
    out = loss(batch.select(*loss.in_keys, strict=False))
    close(out["kl"], 15.5)
    close(grad(out, live), [0.1, 0.1, 0])
