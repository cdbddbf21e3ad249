"""The fast path for categorical and normal heads, against torch's distributions and the plain path."""

import copy
import math

import pytest
import torch
import torch.distributions as D
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl import modules as rl
from torchrl.envs import ExplorationType, set_exploration_type

import objectives as o
from objectives.scoring.joint import JointScorer
from tests.actors import KINDS, WIDTH, build, linear, normal, single
from tests.tools import fixed_actor, grad, same

CLASSES = {"first": 4, "other": 3, "second": 4}
NORMALS = {"aim": D.Normal, "move": rl.IndependentNormal}


def many_heads(size=(11,), classes=CLASSES):
    network = TensorDictSequential(
        *(linear("observation", ("params", name, "logits"), count) for name, count in classes.items()),
        *(normal("observation", "params", name) for name in NORMALS),
    )
    actor = rl.ProbabilisticActor(
        network,
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {**NORMALS, **dict.fromkeys(classes, D.Categorical)}},
        return_log_prob=True,
    ).double()
    batch = TensorDict(observation=torch.randn(*size, WIDTH), advantage=torch.randn(size), batch_size=size)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = actor(batch.double())
        for weight in actor.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return actor, batch


def plainly(loss):
    plain = copy.copy(loss)
    plain._fastest_scorer = loss._scorer
    return plain


def assert_as_plain(loss, batch):
    found, wanted = loss(batch), plainly(loss)(batch)
    same(found, wanted)
    same(grad(found, *loss.parameters()), grad(wanted, *loss.parameters()))


def softmaxes(loss, batch):
    """How many softmaxes a call takes, which tells the two paths apart."""

    class Count(TorchDispatchMode):
        found = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.found += func is torch.ops.aten._log_softmax.default
            return func(*args, **(kwargs or {}))

    with Count() as count:
        loss(batch)
    return count.found


@pytest.mark.parametrize("size", [(11,), (4, 5), (4, 4), (1,)])
def test_stacked_heads_give_the_sums_of_torchs_distributions(size):
    actor, batch = many_heads(size)
    heads = actor.get_dist(batch.copy()).dists

    def summed(parts):
        return sum(part.reshape(*size, -1).sum(-1) for part in parts)

    ratio = summed(head.log_prob(batch[key]) - batch[f"{key}_log_prob"] for key, head in heads.items()).exp()
    entropy = summed(head.entropy() for head in heads.values()).mean()
    total = -(ratio * batch["advantage"]).mean() - 0.3 * entropy
    out = o.ppo(actor, None, clip=None, entropy_coef=0.3)(batch)
    same([out["total"], out["entropy"]], [total, entropy])
    same(grad(out, *actor.parameters()), torch.autograd.grad(total, list(actor.parameters())))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_actor_gets_the_plain_paths_result(kind):
    setup = build(kind)
    loss = o.ppo(setup.actor, setup.critic, entropy_coef=0.1, layout=setup.layout)
    assert_as_plain(loss, setup.batch)
    if kind in ("categorical", "independent_normal", "composite", "agents_composite", "recurrent"):
        assert isinstance(loss._fastest_scorer, JointScorer)


def test_what_stacked_heads_store_at_masked_steps_changes_nothing():
    actor, batch = many_heads((4, 5))
    real = torch.rand(4, 5) < 0.6
    loss, spoilt = o.ppo(actor, None, entropy_coef=0.3), batch.clone().set(("collector", "mask"), real)
    for key in [*CLASSES, *NORMALS, "observation", "aim_log_prob"]:
        spoilt[key][~real] = 99 if key in CLASSES else math.nan
    found, wanted = loss(spoilt), plainly(loss)(batch[real])
    same(found, wanted)
    with torch.autograd.set_detect_anomaly(True):  # which objects to a NaN that is cut off only later
        same(grad(found, *actor.parameters()), grad(wanted, *actor.parameters()))
    assert softmaxes(loss, spoilt) == 2
    step = loss._decisions(*loss._select(spoilt))
    assert torch.equal(step.entropy() != 0, real) and torch.equal(step.log_prob != 0, real)


def test_a_stored_action_that_has_a_graph_is_a_constant():
    actor, batch = many_heads()
    action = batch["move"].requires_grad_()
    assert not grad(o.ppo(actor, None)(batch), action).any()


def test_a_parameter_that_no_network_writes_is_named():
    actor = single(linear("observation", "loc", 2), D.Normal, ["loc", "scale"])
    batch = TensorDict({key: torch.zeros(3, size) for key, size in (("action", 2), ("advantage", 1))}, [3])
    with pytest.raises(KeyError, match='"scale" is not in the batch'):
        o.ppo(actor, None)(batch.set("observation", torch.zeros(3, WIDTH)))


def test_stacked_heads_have_second_derivatives():
    actor, batch = many_heads()
    loss, weights = o.ppo(actor, None, entropy_coef=0.3), list(actor.parameters())

    def curvature(loss):
        slopes = torch.autograd.grad(loss(batch)["total"], weights, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), weights)

    same(curvature(loss), curvature(plainly(loss)))


def test_heads_of_one_size_share_a_softmax_up_to_32_classes():
    for count, wanted in ((32, 1), (33, 2)):
        actor, batch = many_heads(classes={"first": count, "second": count})
        assert softmaxes(o.ppo(actor, None, entropy_coef=0.1), batch) == wanted


def test_heads_that_one_network_writes_are_stacked_too():
    _, batch = many_heads()
    names = ("first", "second")
    network = TensorDictModule(
        lambda x: (x[:, :4], x[:, 1:]), ["observation"], [("params", name, "logits") for name in names]
    )
    options = {"distribution_map": dict.fromkeys(names, D.Categorical)}
    actor = rl.ProbabilisticActor(
        network, ["params"], distribution_class=CompositeDistribution, distribution_kwargs=options
    )
    assert softmaxes(o.ppo(actor, None), batch) == 1


@pytest.mark.parametrize(
    "options",
    [{"entropy_coef": dict.fromkeys([*CLASSES, *NORMALS], 0.1)}, {"kl": o.KL(0.1, estimator="exact")}],
    ids=["entropy by head", "exact KL"],
)
def test_a_term_that_needs_each_head_has_them_scored_once(options):
    actor, batch = many_heads()
    stored = len(CLASSES) if "kl" in options else 0
    assert softmaxes(o.ppo(actor, None, **options), batch) == len(CLASSES) + stored


def test_a_users_term_can_still_ask_for_each_head():
    class Apart:
        name = "apart"

        def __call__(self, step):
            return o.TermOutput(step.entropies()["other"] * step.entropy() + step.exact_kl())

    actor, batch = many_heads()
    assert_as_plain(o.Objective(actor, terms=[Apart()]), batch)


@pytest.mark.parametrize(
    "edit",
    [
        lambda batch: batch.set("other", batch["other"].unsqueeze(-1)),
        lambda batch: batch.set("other", batch["other"].double()),
        lambda batch: batch.set("move", batch["move"].unsqueeze(-1)),
        lambda batch: batch.set("aim_log_prob", batch["aim_log_prob"].sum(-1, keepdim=True)),
    ],
    ids=["a trailing 1", "a float index", "a normal's trailing 1", "a summed log-prob"],
)
def test_unusual_ways_to_store_a_head_give_the_usual_result(edit):
    actor, batch = many_heads()
    loss = o.ppo(actor, None, entropy_coef=0.3)
    same(loss(edit(batch.copy())), loss(batch))


def test_an_action_out_of_range_is_named_among_stacked_heads():
    actor, batch = many_heads()
    batch["second"][3] = 4
    with pytest.raises(ValueError, match='"second" holds an action that its head does not have'):
        o.ppo(actor, None)(batch)


@pytest.mark.parametrize(
    ("kind", "parameters", "action", "log_prob"),
    [
        (D.Categorical, {"logits": [[0.0, 1.0], [0.0, 0.0]]}, [1, 0], -math.log(2 + 2 / math.e)),
        (D.Normal, {"loc": 1.0, "scale": 2.0}, 5.0, -2 - math.log(2 * math.sqrt(2 * math.pi))),
    ],
    ids=["several choices in a head", "a normal without features"],
)
def test_heads_of_other_shapes_are_scored_too(kind, parameters, action, log_prob):
    actor, _ = fixed_actor(kind, **parameters)
    batch = TensorDict(observation=torch.zeros(3), action=torch.tensor([action] * 3), batch_size=[3])
    loss = o.Objective(actor, terms=[o.PolicyTerm(o.Reinforce())])
    assert loss(batch.set("advantage", -torch.ones(3)))["total"].item() == pytest.approx(log_prob)
