"""The exact KL to a frozen reference, and the likelihood of a teacher's action."""

import copy
import itertools

import pytest
import torch
import torch.distributions as D
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from tensordict.nn import TensorDictModule as Module
from torchrl import modules as rl

import objectives as o
from objectives.testing import check_laws
from tests.actors import KINDS, build, linear, normal, single
from tests.tools import batch_of, f64, fixed_actor, grad, same


def held_near(actor, **options):
    return o.Objective(actor, terms=[o.KLTerm(o.KL(1.0, estimator="exact"))], **options)


def with_reference(kind):
    setup = build(kind)
    frozen = copy.deepcopy(setup.actor).requires_grad_(False)
    for weight in frozen.parameters():
        weight += 0.3 * torch.randn_like(weight)
    o.Rescore(frozen, layout=setup.layout, into="ref_log_prob")(setup.batch)
    return setup, frozen


def torch_heads(actor, batch):
    found = actor.get_dist(batch.clone())
    heads = getattr(found, "dists", {"action": found}).values()
    return [D.Normal(head.loc, head.scale) if isinstance(head, rl.TanhNormal) else head for head in heads]


@pytest.mark.parametrize(
    "kind", ["one_hot", "tanh_normal", "beta", "nested", "opaque", "shared_trunk", "agents_composite"]
)
def test_the_reference_kl_and_its_gradient_are_torchs(kind):
    setup, frozen = with_reference(kind)
    out = held_near(setup.actor, layout=setup.layout)(setup.batch)
    pairs = zip(torch_heads(setup.actor, setup.batch), torch_heads(frozen, setup.batch), strict=True)
    expected = sum(D.kl_divergence(live, ref).sum() for live, ref in pairs) / out["num_valid"]
    weights = list(setup.actor.parameters())
    assert expected > 0.01
    same(out["total"], expected)
    same(grad(out, *weights), torch.autograd.grad(expected, weights))


@pytest.mark.parametrize("kind", KINDS)
def test_both_terms_keep_the_laws(kind):
    setup, _ = with_reference(kind)
    loss = held_near(setup.actor, layout=setup.layout)
    heads = [head.key for head in loss.decisions(setup.batch).scores.heads]
    keys = [("teacher", str(index)) for index in range(len(heads))]
    for head, key in zip(heads, keys, strict=True):
        setup.batch.get("agents", setup.batch)[key] = setup.batch[head].clone()
    loss.terms["nll"] = o.NLLTerm(action=keys)
    report = check_laws(loss, setup.batch, laws=[2, 5, 6, 9, 11] if kind == "nested" else [2, 5, 6, 9])
    assert report.ok, report


def test_a_privileged_teacher_may_have_other_inputs_keys_and_classes():
    student = build("unsummed_normal")
    batch = student.batch.set("secret", torch.randn(4, 5, 5).double())
    network = normal("secret", "teacher").double()
    inputs = {"loc": ("teacher", "loc"), "scale": ("teacher", "scale")}
    teacher = single(network, lambda loc, scale: D.Independent(D.Normal(loc.tanh(), scale), 1), inputs)
    o.Rescore(teacher, into="ref_log_prob")(batch)
    loc, scale = network.module(batch["secret"])
    expected = D.kl_divergence(student.actor.get_dist(batch.clone()), D.Normal(loc.tanh(), scale))
    same(held_near(student.actor)(batch.exclude("secret"))["kl"], expected.sum(-1).mean())


def test_an_action_that_only_the_student_masks_adds_nothing():
    setup = build("masked")
    teacher = single(linear("observation", "logits", 4), D.Categorical).double()
    out = held_near(setup.actor)(o.Rescore(teacher, into="ref_log_prob")(setup.batch))
    live, ref = (actor.get_dist(setup.batch.clone()).probs for actor in (setup.actor, teacher))
    same(out["kl"], torch.xlogy(live, live / ref).sum(-1).mean())
    assert all(each.isfinite().all() for each in grad(out, *setup.actor.parameters()))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda: single(normal("observation"), rl.TanhNormal, low=-2.0, high=4.0), "other bounds"),
        (lambda: single(normal("observation"), D.Normal), r"is Normal\(.* in the reference and TanhNormal"),
    ],
)
def test_a_reference_without_a_closed_form_to_the_actor_is_refused(teacher, message):
    setup, _ = with_reference("tanh_normal")  # the second reference replaces all of the first
    o.Rescore(teacher().double(), into="ref_log_prob")(setup.batch)
    with pytest.raises(ValueError, match=message):
        held_near(setup.actor)(setup.batch)


def test_a_reference_log_prob_alone_is_refused():
    setup, _ = with_reference("categorical")
    with pytest.raises(KeyError, match="needs the distributions of the reference"):
        held_near(setup.actor)(setup.batch.exclude("ref_log_prob_params"))


class Unknown(D.Distribution):
    def __init__(self, logits):
        self.log_prob = D.Categorical(logits=logits).log_prob
        super().__init__(logits.shape[:-1], validate_args=False)


def two_choices(first):
    """An actor whose second choice depends on its first, and its table of joint log-probs."""
    prior, table = torch.nn.Embedding(1, 2).double(), torch.nn.Embedding(2, 3).double()
    actor = ProbabilisticTensorDictSequential(
        Module(prior, ["observation"], [("a", "logits")]),
        ProbabilisticTensorDictModule(
            [("a", "logits")], ["x"], distribution_class=first, return_log_prob=True
        ),
        Module(table, ["x"], [("b", "logits")]),
        ProbabilisticTensorDictModule(
            [("b", "logits")], ["y"], distribution_class=D.Categorical, return_log_prob=True
        ),
        return_composite=True,
    )
    return actor, (prior.weight.log_softmax(1).T + table.weight.log_softmax(1)).flatten()


def every_pair():
    x, y = torch.tensor(list(itertools.product(range(2), range(3)))).T
    return batch_of(observation=0 * x, x=x, y=y)


@pytest.mark.parametrize("first", [D.Categorical, Unknown])
def test_dependent_heads_and_unknown_ones_give_the_joint_kl_and_its_gradient_on_average(first):
    (actor, live), (frozen, ref), (acted, old) = (two_choices(first) for _ in range(3))
    batch = o.Rescore(frozen, into="ref_log_prob")(o.Rescore(acted)(every_pair()))
    out = held_near(actor)(batch.set("priority_weight", 6 * old.detach().exp()))
    expected, weights = (live.exp() * (live - ref)).sum(), list(actor.parameters())
    same(out["total"], expected)
    same(grad(out, *weights), torch.autograd.grad(expected, weights))


@pytest.mark.parametrize("action", ["teacher", [("teacher", "x"), ("teacher", "y")]])
def test_later_heads_are_conditioned_on_the_teachers_action(action):
    (actor, live), batch, chosen = two_choices(D.Categorical), every_pair(), torch.tensor([5, 5, 3, 0, 4, 1])
    batch["teacher"] = batch.select("x", "y")[chosen]
    terms = [o.NLLTerm(name="own"), o.NLLTerm(action=action)]
    out = o.Objective(actor, terms=terms)(batch)
    same([out["loss_own"], out["loss_nll"]], [-live.mean(), -live[chosen].mean()])
    with pytest.raises(ValueError, match='an action for each of "x", "y"'):
        o.Objective(actor, terms=[o.NLLTerm(action=("teacher", "x"))])(batch)


def test_the_teacher_need_not_label_every_step_and_the_student_need_not_have_acted():
    actor, weights = fixed_actor(D.Normal, loc=f64(0.5), scale=f64(2.0))
    batch = batch_of(observation=[0.0] * 3, label=[1.5, torch.nan, 4.5], labelled=[1.0, 0, 1])
    out = o.Objective(actor, terms=[o.NLLTerm(3.0, action="label", where="labelled")])(batch)
    same(out["total"], -D.Normal(f64(0.5), f64(2.0)).log_prob(f64([1.5, 4.5])).sum())
    same(grad(out, weights["loc"]), f64(-(1 + 4) / 4))


def test_another_action_cannot_be_scored_from_log_probs_alone():
    with pytest.raises(ValueError, match="needs a probabilistic actor"):
        o.Objective(None, terms=[o.NLLTerm(action="label")])(batch_of(log_prob=[0.0], label=[1.0]))


def test_the_audit_names_a_reference_that_ppo_does_not_read():
    setup = build("composite", drift=0)
    o.Rescore(setup.actor, into="ref_log_prob")(setup.batch)
    loss = o.ppo(setup.actor, setup.critic, kl=o.KL(0.1))
    assert [finding.check for finding in o.audit(loss, setup.batch).findings] == ["unread_reference"]
    loss.terms["ref_kl"] = o.KLTerm(o.KL(0.1, estimator="exact"), name="ref_kl")
    assert o.audit(loss, setup.batch).ok
