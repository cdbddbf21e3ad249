"""What the peers' values leave open about the parts for language models: edges, NaN and mistakes."""

import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import objectives as o
from objectives.testing import check_laws
from tests.actors import build_tokens, with_teacher
from tests.tools import batch_of, close, f64, grad, same


def loss_of(*terms, actor=None):
    return o.Objective(actor, terms=terms, layout=o.Tokens())


def top_k(student, teacher):
    entries = {"topk_log_prob": student[None, None], "teacher_topk_log_prob": teacher[None, None]}
    return batch_of(token_mask=[[1]], **entries)


@pytest.mark.parametrize(
    "part", [o.DPPO(), o.VESPO(), o.NLLTerm(), o.PolicyTerm(o.Clip(), correction=o.OffPolicyMask(0.0))]
)
def test_they_keep_the_laws_on_steps_and_agents_too(part):
    report = check_laws(part, laws=[2, 5, 7, 13])
    assert report.ok, report


def test_dppo_frees_a_rare_token_and_holds_a_likely_one():
    batch = batch_of(
        log_prob=[[math.log(0.01), math.log(0.95)]],
        old_log_prob=f64([[0.001, 0.79]]).log(),
        token_mask=[[1, 1]],
        advantage=[1.0],
    )
    close(grad(loss_of(o.PolicyTerm(o.DPPO(0.15)))(batch), batch["log_prob"]), [[-5, 0]])
    close(loss_of(o.PolicyTerm(o.DPPO((0.15, None))))(batch)["clip_fraction"], 0)


def test_dppo_does_not_block_a_token_because_its_probability_rounds_to_one():
    batch = batch_of(log_prob=[[0, 0]], old_log_prob=[[-1e-4, 0]], token_mask=[[1, 1]], advantage=[1.0])
    close(
        grad(loss_of(o.PolicyTerm(o.DPPO(0.05, divergence="kl")))(batch), batch["log_prob"]), [[-0.5, -0.5]]
    )


def test_the_off_policy_mask_goes_by_the_advantage_that_it_is_given():
    batch = batch_of(log_prob=[[-2], [-2]], token_mask=[[1], [1]], advantage=[1, -1], cost=[-1, 1])
    step = o.grpo(None).decisions(batch)
    close(o.OffPolicyMask(1.0)(step), [1, 0])
    close(o.OffPolicyMask(1.0, advantage="cost")(step), [0, 1])
    close(o.OffPolicyMask(2.0)(step), [1, 1])


def test_the_likelihood_counts_where_the_entry_is_positive_and_hides_no_nan():
    batch = batch_of(log_prob=[[-1, -3], [-math.inf, -7]], token_mask=[[1, 1], [1, 1]], good=[0.2, -1])
    loss = loss_of(o.NLLTerm(where="good", name="sft"))
    out = loss(batch.exclude("old_log_prob"))
    close(torch.stack([out["loss_sft"], out["sft_nll"]]), [1, 2])
    close(grad(out, batch["log_prob"]), [[-0.25, -0.25], [0, 0]])
    assert loss(batch.set("good", f64([math.nan, 0])))["total"].isnan()


@pytest.mark.parametrize("tail", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_over_the_whole_vocabulary_distillation_is_the_exact_kl(tail, dtype):
    logits = torch.randn(7, dtype=dtype, requires_grad=True)
    student, teacher = Categorical(logits=logits), Categorical(logits=torch.randn(7, dtype=dtype))
    for name, pair in (("forward", (teacher, student)), ("reverse", (student, teacher))):
        out = loss_of(o.DistillTerm(divergence=name, tail=tail))(top_k(logits.log_softmax(0), teacher.logits))
        wanted = kl_divergence(*pair)
        close(out["distill"], wanted.detach(), 1e-5)
        close(out["teacher_mass"], 1)
        close(grad(out, logits), torch.autograd.grad(wanted, logits, retain_graph=True)[0], 1e-5)


@pytest.mark.parametrize("tail", [True, False])
@pytest.mark.parametrize("divergence", ["forward", "reverse", "jsd"])
def test_distillation_stays_finite_at_the_extremes_and_hides_no_nan(divergence, tail):
    loss = loss_of(o.DistillTerm(divergence=divergence, tail=tail))
    ends = [[0, -math.inf], [-math.inf, 0], [-1e4, -2e4], [-math.inf, -math.inf], [-1, -2]]
    for student in torch.tensor(ends):
        for teacher in torch.tensor(ends):
            live = student.clone().requires_grad_()
            out = loss(top_k(live, teacher))
            assert -1e-6 < out["total"] < math.inf
            assert grad(out, live).isfinite().all()
    assert loss(top_k(f64([-1, -2]), f64([-1, math.nan])))["total"].isnan()


def test_the_student_is_the_live_one_whatever_is_stored():
    setup = with_teacher(build_tokens())
    loss = loss_of(o.DistillTerm(), actor=setup.actor)
    stale = setup.batch.copy().set("topk_log_prob", setup.batch["teacher_topk_log_prob"])
    same(loss(stale), loss(setup.batch))
    assert loss(stale)["distill"] > 0.1


def test_on_its_own_samples_distill_has_the_gradient_of_the_reverse_kl():
    logits = f64([0.3, -1, 0.8], grad=True)
    student, teacher = Categorical(logits=logits), Categorical(logits=f64([1, 0.5, -2]))
    live = student.logits[:, None]  # each token once, weighted by its probability
    batch = batch_of(log_prob=live, old_log_prob=live.detach(), token_mask=[[1]] * 3)
    batch.update({"teacher_log_prob": teacher.logits[:, None], "priority_weight": 3 * student.probs.detach()})
    wanted = torch.autograd.grad(kl_divergence(student, teacher), logits, retain_graph=True)[0]
    same(grad(o.distill(None)(o.TeacherAdvantage()(batch)), logits), wanted)


def test_the_teachers_advantage_is_the_same_before_and_after_packing():
    batch, advantage = build_tokens().batch, o.TeacherAdvantage(teacher="ref_log_prob", clamp=0.2)
    found = advantage(o.pack(batch, max_tokens=20))["advantage"]
    same(found, o.pack(advantage(batch), max_tokens=20)["advantage"])


MISTAKES = {
    "divergence='js'": lambda: o.DPPO(divergence="js"),
    "delta must be at least 0": lambda: o.DPPO((-0.1, 0.1)),
    "lambda_neg": lambda: o.VESPO(lambda_neg=0),
    "against='reference'": lambda: o.OffPolicyMask(0.1, against="reference"),
    'Use divergence="forward"': lambda: o.DistillTerm(divergence="jsd", beta=0),
    "the same K tokens": lambda: loss_of(o.DistillTerm())(top_k(f64([-1, -2]), f64([-1]))),
    "one token": lambda: loss_of(o.DistillTerm(tail=False))(top_k(f64([-1]), f64([-1]))),
    "Score the batch with the teacher": lambda: o.TeacherAdvantage()(build_tokens().batch),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, KeyError), match=message):
        MISTAKES[message]()
