"""The laws, over every preset, reduction and kind of actor."""

import pytest
import torch

import objectives as o
from objectives.testing import check_laws
from tests.actors import KINDS, build, build_tokens, with_teacher

# Law 11 compiles, which is slow, so it has a test of its own on the losses that have every part. Law 15
# is about the advantage modules, and is tested with them.
QUICK = [law for law in range(1, 15) if law != 11]

STEP_LOSSES = {
    "plain": lambda preset, s: preset(s.actor, s.critic, layout=s.layout),
    "everything": lambda preset, s: preset(
        s.actor,
        s.critic,
        clip=(0.1, 0.3),
        value_clip=0.1,
        entropy_coef=0.1,
        kl=o.KL(0.3, estimator="exact"),
        layout=s.layout,
    ),
    "penalty": lambda preset, s: preset(s.actor, None, clip=None, kl=o.KL(0.3), layout=s.layout),
}


def token_options(kl):
    return {
        "kl": kl,
        "correction": o.Correction(level="geometric", max_weight=1.1),
        "filters": [o.LogProbError(1.35)],
    }


TOKEN_LOSSES = {
    "grpo": lambda s, kl, **how: o.grpo(s.actor, **token_options(kl), **how),
    "dapo": lambda s, kl, **how: o.dapo(s.actor, **how),
    "gspo": lambda s, kl, **how: o.gspo(s.actor, clip=0.1, **token_options(kl), **how),
    "cispo": lambda s, kl, **how: o.cispo(s.actor, clip=0.2, **token_options(kl), **how),
    "sapo": lambda s, kl, **how: parts(
        s, o.PolicyTerm(o.SAPO(), correction=o.Correction(level="sequence")), kl, how
    ),
    "gmpo": lambda s, kl, **how: parts(s, o.PolicyTerm(o.GMPO(0.4)), kl, how),
    "dppo": lambda s, kl, **how: parts(
        s, o.PolicyTerm(o.DPPO(0.01, divergence="kl", max_weight=1.2)), kl, how
    ),
    "vespo": lambda s, kl, **how: parts(s, o.PolicyTerm(o.VESPO(), correction=o.OffPolicyMask(0.1)), kl, how),
    "distill": lambda s, kl, **how: distilling(with_teacher(s), how),
    "dual": lambda s, kl, **how: parts(s, o.PolicyTerm(o.Clip(dual=1.5, max_ratio=2.0)), kl, how),
    "on_policy": lambda s, kl, **how: parts(
        s,
        o.PolicyTerm(o.Reinforce(), ratio="on_policy", correction=o.Correction(mode="mask", max_weight=1.2)),
        kl,
        how,
    ),
}


def parts(setup, policy, kl, how):
    terms = [policy, o.KLTerm(kl, weighted=True), o.EntropyTerm(0.1), o.ValueTerm(setup.critic, clip=0.2)]
    return o.Objective(
        setup.actor, terms=terms, layout=o.Tokens(), filters=[o.Drop("mask_sample", required=False)], **how
    )


def distilling(setup, how):
    loss = o.distill(setup.actor, correction=o.OffPolicyMask(0.1, against="generation"), **how)
    terms = [o.DistillTerm(), o.DistillTerm(divergence="reverse", tail=False, name="reverse")]
    terms += [o.DistillTerm(divergence="jsd", name="jsd"), o.NLLTerm(0.3, where=("next", "reward"))]
    loss.terms.update({term.name: term for term in terms})
    return loss


def assert_laws(loss, batch, laws, exempt, **options):
    report = check_laws(loss, batch, laws=laws, **options)
    assert report.ok, report
    assert {result.law for result in report.results if result.status == "n/a"} <= exempt


@pytest.mark.parametrize("variant", STEP_LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_ppo_and_mappo_keep_the_laws(kind, variant):
    setup = build(kind)
    loss = STEP_LOSSES[variant](o.mappo if kind.startswith("agents") else o.ppo, setup)
    setup.batch["priority_weight"] = 0.5 + torch.rand(setup.size).double()
    many_heads = kind in (
        "composite",
        "nested",
        "head_masks",
        "autoregressive",
        "agents_composite",
        "unsummed_normal",
    )
    assert_laws(loss, setup.batch, QUICK, {8, 10, 14} if many_heads else {1, 8, 10, 14})


@pytest.mark.parametrize("reduction", ["mean", "sequence_mean", "sequence_sum"])
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_token_losses_keep_the_laws(name, reduction):
    setup, kl = build_tokens(), o.KL(0.2)
    loss = TOKEN_LOSSES[name](setup, kl, reduction=reduction)
    assert_laws(loss, setup.batch, QUICK, {1, 8}, advantage=o.GroupAdvantage())


def test_dr_grpo_keeps_the_laws():
    setup = build_tokens()
    loss = o.dr_grpo(setup.actor, length=16, **token_options(o.KL(0.2)))
    assert_laws(loss, setup.batch, QUICK, {1, 8}, advantage=o.GroupAdvantage(scale=None))


@pytest.mark.parametrize("reduction", ["sequence_mean", "sequence_sum"])
def test_sequence_reductions_over_agents_keep_the_laws(reduction):
    setup = build("agents_masked")
    terms = [o.PolicyTerm(o.Clip(), ratio="sequence"), o.ValueTerm(setup.critic, loss="smooth_l1")]
    loss = o.Objective(setup.actor, terms=terms, layout=setup.layout, reduction=reduction)
    assert_laws(loss, setup.batch, QUICK, {4, 8, 10, 14})


def test_token_ppo_and_its_reward_share_one_kl():
    setup, kl = build_tokens(), o.KL(0.2)
    loss = TOKEN_LOSSES["dual"](setup, kl)
    assert_laws(
        loss, setup.batch, [4, 8], set(), advantage=o.TokenGAE(setup.critic, gamma=0.9, lmbda=0.8, kl=kl)
    )


@pytest.mark.compiles
@pytest.mark.parametrize("kind", [*KINDS, *TOKEN_LOSSES, "dr_grpo"])
def test_the_device_never_waits(kind):
    setup = build(kind) if kind in KINDS else build_tokens()
    if kind in KINDS:
        loss = STEP_LOSSES["everything"](o.mappo if kind.startswith("agents") else o.ppo, setup)
    elif kind == "dr_grpo":
        loss = o.dr_grpo(setup.actor, length=16)
    else:
        loss = TOKEN_LOSSES[kind](setup, o.KL(0.2), reduction="mean" if kind == "dapo" else "sequence_mean")
    assert_laws(loss, setup.batch, [11], set())
