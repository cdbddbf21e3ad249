"""Law 13: a call uses the modules, terms and settings as they are, and live entries before stored ones."""

import copy
import math

import pytest
import torch
import torch.distributions as D
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import modules as rl
from torchrl.objectives import ClipPPOLoss

import objectives as o
from objectives.testing import check_laws
from tests.actors import WIDTH, build, build_tokens, linear, single
from tests.tools import close, grad, same


def layer(source, target):
    return Module(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), [source], [target])


def shared(trunk=None, features="hidden", policy=None):
    """An actor and a value head as TorchRL's docs build them, and a batch from older weights."""
    policy = single(policy or linear(features, "logits", 4), D.Categorical, ["logits"])
    value = rl.ValueOperator(nn.Linear(WIDTH, 1), [features])
    both = rl.ActorValueOperator(trunk or layer("observation", features), policy, value).double()
    sizes = {"observation": WIDTH, "advantage": 1, "value_target": 1}
    batch = TensorDict({key: torch.randn(9, size).double() for key, size in sizes.items()}, [9])
    with torch.no_grad():
        both(batch)
        for weight in both.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return both, batch


class Writer(nn.Module):
    """A trunk that takes and gives a TensorDict."""

    in_keys, out_keys = ("observation",), ("hidden",)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, batch):
        return batch.set("hidden", self.linear(batch["observation"]))


SHARED = {
    "plain": shared,
    "nested key": lambda: shared(features=("features", "top")),
    "deep": lambda: shared(TensorDictSequential(layer("observation", "low"), layer("low", "hidden"))),
    "own forward": lambda: shared(Writer()),
    "overwritten": lambda: shared(
        policy=TensorDictSequential(layer("hidden", "hidden"), linear("hidden", "logits", 4))
    ),
}


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("critic", ["get_value_head", "get_value_operator"])
@pytest.mark.parametrize("kind", SHARED)
def test_a_critic_on_the_actors_trunk_gives_torchrls_gradient(kind, critic, stored):
    both, batch = SHARED[kind]()
    actor, critic, weights = both.get_policy_operator(), getattr(both, critic)(), list(both.parameters())
    batch = batch if stored else batch.exclude("hidden", "features")
    options = {"entropy_bonus": False, "loss_critic_type": "l2", "functional": False}
    theirs = ClipPPOLoss(actor, critic, critic_coeff=0.5, **options)(batch)
    expected = torch.autograd.grad(theirs["loss_objective"] + theirs["loss_critic"], weights)
    value_first = o.Objective(actor, terms=[o.ValueTerm(critic), o.PolicyTerm(o.Clip())])
    for loss in (o.ppo(actor, critic), value_first):
        same(grad(loss(batch), *weights), expected, 1e-7)


@pytest.mark.compiles
def test_a_value_head_keeps_the_laws_and_its_trunk_runs_once():
    both, batch = shared()
    loss, calls = o.ppo(both.get_policy_operator(), both.get_value_head()), []
    assert check_laws(loss, batch).ok
    both.module[0].module.register_forward_hook(lambda *_: calls.append(1))
    loss(batch)
    assert len(calls) == 1


class OwnDistribution(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(WIDTH, WIDTH).double(), nn.Linear(WIDTH, 4).double()

    def get_dist(self, batch):
        return D.Categorical(
            logits=self.head(batch.set("hidden", self.trunk(batch["observation"]))["hidden"])
        )


def test_an_actor_with_only_get_dist_is_scored_and_feeds_its_critic():
    (both, batch), actor = shared(), OwnDistribution()
    critic, kept = both.get_value_head(), torch.arange(9) > 1
    hidden = actor.trunk(batch["observation"])
    ratio = (
        D.Categorical(logits=actor.head(hidden)).log_prob(batch["action"]) - batch["action_log_prob"]
    ).exp()
    each = 0.5 * (critic.module(hidden) - batch["value_target"]) ** 2 - ratio[:, None] * batch["advantage"]
    expected = torch.autograd.grad(each[kept].mean(), actor.trunk.weight)[0]
    batch["observation"][0], batch["collector", "mask"] = math.nan, kept
    same(grad(o.ppo(actor, critic, clip=None)(batch), actor.trunk.weight), expected)


def fresh(setup, **options):
    return o.ppo(setup.actor, setup.critic, **{"entropy_coef": 0.1} | options)


class Constant:
    name = "values"  # no module, and named like a method of a dictionary

    def __call__(self, step):
        return o.TermOutput(torch.ones_like(step.log_prob))


CHANGES = {
    "replace a term": (
        lambda loss: loss.terms.update({"entropy": o.EntropyTerm(0.5)}),
        {"entropy_coef": 0.5},
    ),
    "set an attribute": (
        lambda loss: setattr(loss.terms, "entropy", o.EntropyTerm(0.5)),
        {"entropy_coef": 0.5},
    ),
    "delete a term": (lambda loss: loss.terms.pop("entropy"), {"entropy_coef": 0}),
    "coefficient": (lambda loss: setattr(loss.terms["critic"], "coef", 2.0), {"value_coef": 2.0}),
    "by head": (
        lambda loss: setattr(loss.terms["entropy"], "coef", {"tool": 0.3, "move": 0.0}),
        {"entropy_coef": {"tool": 0.3, "move": 0.0}},
    ),
    "surrogate": (lambda loss: setattr(loss.terms["objective"], "surrogate", o.Clip(0.01)), {"clip": 0.01}),
    "clip": (lambda loss: setattr(loss.terms["objective"].surrogate, "eps", 0.01), {"clip": 0.01}),
    "mask key": (lambda loss: setattr(loss, "loss_mask_key", "odd"), {"layout": o.Steps(mask="odd")}),
    "filters": (
        lambda loss: setattr(loss, "filters", [*loss.filters, o.Drop("odd")]),
        {"filters": [o.Drop("odd")]},
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_follows_a_change(change):
    setup, (make, options) = build("composite"), CHANGES[change]
    loss, batch = fresh(setup), setup.batch.set("odd", torch.arange(11) % 2 == 1)
    loss(batch)
    make(loss)
    expected = fresh(setup, **options)
    same(loss(batch), expected(batch))
    assert (loss.in_keys, loss.out_keys) == (expected.in_keys, expected.out_keys)


def test_terms_may_be_added_renamed_and_replaced_all_at_once():
    setup = build("categorical")
    loss = o.ppo(setup.actor, setup.critic)
    loss.terms["values"] = constant = Constant()
    loss.terms["objective"].name = "policy"
    out = loss(setup.batch)
    assert loss.terms["values"] is constant and "policy_ESS" in loss.out_keys
    close(out["total"], out["loss_policy"] + out["loss_critic"] + 1, 1e-12)
    loss.terms = [Constant()]
    assert copy.deepcopy(loss)(setup.batch)["total"] == 1


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_the_next_call_runs_a_replaced_module_of_the_actor_or_the_critic(compiled):
    setup = build("categorical")
    loss, batch = fresh(setup), setup.batch.set("other", torch.randn(11, WIDTH).double())
    call = torch.compile(loss, backend="eager", fullgraph=True) if compiled else loss
    call(batch)
    setup.actor.module[0] = network = linear("other", "logits", 4).double()
    loss.critic_network = critic = linear("other", "state_value", 1).double()
    loss.terms["entropy"] = o.EntropyTerm(0.5)
    same(call(batch), o.ppo(single(network, D.Categorical), critic, entropy_coef=0.5)(batch))
    assert "other" in loss.in_keys and "observation" not in loss.in_keys


def test_the_next_call_follows_the_options_of_a_distribution():
    setup = build("tanh_normal")
    loss, rescore = fresh(setup), o.Rescore(setup.actor)
    loss(rescore(setup.batch.clone()))
    setup.actor[1].distribution_kwargs = {"low": -5.0, "high": 4.0}
    expected = setup.actor.get_dist(setup.batch.clone()).log_prob(setup.batch["action"]).detach()
    same(loss.decisions(setup.batch).log_prob.detach(), expected, 1e-6)
    same(rescore(setup.batch)["action_log_prob"], expected, 1e-6)


def test_a_kl_follows_its_coefficient_and_its_estimator():
    setup, kl = build("categorical"), o.KL(0.1)
    loss = fresh(setup, kl=kl)
    loss(setup.batch)
    loss.terms["kl"].coef, kl.estimator = 0.4, "exact"
    same(loss(setup.batch), fresh(setup, kl=o.KL(0.4, estimator="exact"))(setup.batch))
    assert "logits" in loss.in_keys


@pytest.mark.parametrize(
    ("kind", "arguments", "change"),
    [
        (o.GDPO, {"weights": {("next", "reward"): 1.0}}, {"scale": None, "baseline": "leave_one_out"}),
        (o.GDPO, {"weights": {("next", "reward"): 1.0}}, {"weights": {"cost": -1.0}}),
        (o.ReinforcePlusPlus, {}, {"baseline": "mean", "layout": o.Tokens(reward="cost")}),
        (o.GroupAdvantage, {}, {"layout": o.Tokens(reward="cost", advantage="edge")}),
        (o.TDError, {"critic": None, "layout": o.Tokens()}, {"key": "priority"}),
    ],
)
def test_an_advantage_module_follows_its_settings(kind, arguments, change):
    batch, module = build_tokens().batch.set("cost", torch.randn(9).double()), kind(**arguments)
    for name, value in change.items():
        setattr(module, name, value)
    expected = kind(**arguments | change)
    same(module(batch.clone()), expected(batch.clone()))
    assert (module.in_keys, module.out_keys) == (expected.in_keys, expected.out_keys)


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (lambda loss: loss, "reduction", "sum", "not known"),
        (lambda loss: loss, "length", 8, "only applies"),
        (lambda loss: loss, "entropy_coeff", 0.5, r'loss.terms\["entropy"\].coef'),
        (lambda loss: loss, "actor", nn.Linear(1, 1), "Set actor_network"),
        (lambda loss: loss, "filters", o.Drop("flag"), "must be a list"),
        (lambda loss: loss, "terms", [], "terms is empty"),
        (lambda loss: loss, "critic_network", nn.Linear(1, 1), "TensorDict module"),
        (lambda loss: loss.terms["objective"], "ratio", "sequences", "not known"),
        (lambda loss: loss.terms["critic"], "loss", "huber", "not known"),
        (lambda loss: o.Correction(), "mode", "reject", "not known"),
        (lambda loss: o.GroupAdvantage(), "scale", "all", "not known"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_when_it_is_made(owner, name, value, message):
    setup = build("categorical")
    loss = fresh(setup)
    with pytest.raises((ValueError, AttributeError), match=message):
        setattr(owner(loss), name, value)
    same(loss(setup.batch), fresh(setup)(setup.batch))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (o.Clip(), "is not a term"),
        (o.EntropyTerm(0.2), 'both write "loss_entropy"'),
        (o.PolicyTerm(o.Reinforce(), ratio="on_policy", name="other"), "holds for the whole loss"),
    ],
)
def test_a_term_that_does_not_fit_the_others_is_refused(term, message):
    with pytest.raises(ValueError, match=message):
        fresh(build("categorical")).terms["more"] = term


class Cached:
    name = "cached"

    def __init__(self, coef):
        self.coef, self.minus = coef, -coef

    def __call__(self, step):
        return o.TermOutput(step.log_prob, coef=self.minus)


class Stored:
    name = "stored"

    def __call__(self, step):
        return o.TermOutput(step.read_vector("hidden").sum(-1) * step.log_prob)


class Frozen(o.Objective):
    def forward(self, batch, totals=None):
        self.__dict__.setdefault("first", [o.Objective(self.actor_network, terms=self.terms.values())])
        return self.first[0](batch, totals)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda actor: o.Objective(actor, terms=[Cached(0.3)]), "assigning Cached.coef"),
        (lambda actor: o.Objective(actor, terms=[Stored()]), 'stored copy of "hidden"'),
        (lambda actor: Frozen(actor, terms=[o.EntropyTerm(0.1)]), "is not called"),
        (lambda actor: ClipPPOLoss(actor, None, functional=False), "replacing the actor's first module"),
    ],
)
def test_the_law_finds_what_is_stale(make, message):
    both, batch = shared()
    assert message in check_laws(make(both.get_policy_operator()), batch, laws=13).broken[0].message


def test_every_law_is_tried_by_default():
    assert [result.law for result in check_laws(o.Reinforce()).results] == list(range(1, 16))
