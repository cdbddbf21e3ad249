"""A user's part can do all that a built-in one does."""

import inspect
import sys
import types

import pytest
import torch
from tensordict.nn import TensorDictModule as Module
from torch import nn

import objectives as o
from objectives.batch.metrics import Mean
from objectives.testing import check_laws
from tests.actors import WIDTH, build, build_tokens, linear, with_teacher
from tests.tools import batch_of, close, f64, grad, policy_loss, same


def pasted(kind, monkeypatch):
    """The class, from a copy of its whole file."""
    module = types.ModuleType("users_file")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(inspect.getsource(sys.modules[kind.__module__]), vars(module))
    return getattr(module, kind.__name__)


def on_tokens(*terms, filters=()):
    return lambda s: o.Objective(s.actor, terms=terms, layout=o.Tokens(), filters=filters)


# For each kind of part, from the class and a set-up to a loss or an advantage module.
USES = {
    o.Clip: lambda k, s: on_tokens(o.PolicyTerm(k(0.1, dual=1.5)))(s),
    o.CISPO: lambda k, s: on_tokens(o.PolicyTerm(k(0.1)))(s),
    o.GMPO: lambda k, s: on_tokens(o.PolicyTerm(k(0.1)))(s),
    o.SAPO: lambda k, s: on_tokens(o.PolicyTerm(k()))(s),
    o.DPPO: lambda k, s: on_tokens(o.PolicyTerm(k(0.02)))(s),
    o.VESPO: lambda k, s: on_tokens(o.PolicyTerm(k()))(s),
    o.OffPolicyMask: lambda k, s: o.grpo(s.actor, correction=k(0.0, against="generation")),
    o.NLLTerm: lambda k, s: on_tokens(k(where=("next", "reward")))(s),
    o.DistillTerm: lambda k, s: on_tokens(k())(with_teacher(s)),
    o.TeacherAdvantage: lambda k, s: k(teacher="ref_log_prob"),
    o.OverlongPenalty: lambda k, s: k(5, 3),
    o.Reinforce: lambda k, s: s.batch.pop("old_log_prob") is None or on_tokens(o.PolicyTerm(k()))(s),
    o.Correction: lambda k, s: o.grpo(s.actor, correction=k(level="geometric", max_weight=1.1)),
    o.PolicyTerm: lambda k, s: on_tokens(k(o.Clip(), ratio="on_policy"), o.KLTerm(o.KL(1), against="old"))(s),
    o.EntropyTerm: lambda k, s: on_tokens(k({"entropy": 0.3}, name="spread"))(s),
    o.ValueTerm: lambda k, s: on_tokens(k(s.critic, clip=0.1))(s),
    o.KLTerm: lambda k, s: o.Objective(s.actor, terms=[k(o.KL(0.1, estimator="exact"), against="old")]),
    o.Drop: lambda k, s: o.grpo(s.actor, filters=[k("mask_sample")]),
    o.LogProbError: lambda k, s: o.grpo(s.actor, filters=[k(1.3)]),
    o.GAE: lambda k, s: k(None, gamma=0.9, lmbda=0.8),
    o.VTrace: lambda k, s: k(s.actor, None, gamma=0.9, max_rho=1.1),
    o.TokenGAE: lambda k, s: k(s.critic, gamma=0.9, lmbda=o.LengthAdaptive(0.5), kl=o.KL(0.1)),
    o.ReinforcePlusPlus: lambda k, s: k(baseline="mean"),
    o.GroupAdvantage: lambda k, s: k(),
    o.GDPO: lambda k, s: k({("next", "reward"): 1.0}),
    o.FlagUniformGroups: lambda k, s: k(),
    o.Whiten: lambda k, s: k(layout=o.Tokens()),
    o.TDError: lambda k, s: k(s.critic, layout=o.Tokens()),
    o.Rescore: lambda k, s: k(s.actor, layout=o.Tokens()),
}


def outcome(use, kind, on_steps):
    torch.manual_seed(0)
    setup = build("composite") if on_steps else build_tokens()
    rows = torch.arange(len(setup.batch))
    later = {"done": rows == 4, "terminated": rows == 4, "reward": rows / 3, "state_value": rows / 7}
    setup.batch.update({"mask_sample": rows == 2, **({"next": later} if on_steps else {})})
    module = use(kind, setup)
    out = module(
        setup.batch.select(*module.in_keys, strict=False) if "total" in module.out_keys else setup.batch
    )
    if "total" not in module.out_keys:
        return out, (), (module.in_keys, module.out_keys)
    findings = [finding.check for finding in o.audit(module, setup.batch).findings]
    laws = [result.status for result in check_laws(module, setup.batch, laws=[4, 9]).results]
    told = (module.in_keys, module.out_keys, module.critic_network is None, findings, laws)
    return out, grad(out, *module.parameters()), told


@pytest.mark.parametrize("kind", USES, ids=lambda kind: kind.__name__)
def test_a_pasted_copy_of_a_part_works_like_the_original(kind, monkeypatch):
    found, expected = (
        outcome(USES[kind], each, kind in (o.GAE, o.VTrace, o.KLTerm))
        for each in (pasted(kind, monkeypatch), kind)
    )
    same(found[0], expected[0])
    same(found[1], expected[1])
    assert found[2] == expected[2]


def test_every_built_in_part_is_pasted():
    places = {"surrogates", "terms", "filters", "advantages"}
    kinds = [kind for kind in map(vars(o).get, o.__all__) if inspect.isclass(kind)]
    parts = {k for k in kinds if places & set(k.__module__.split(".")) and "protocol" not in k.__module__}
    assert parts - {o.LengthAdaptive} == set(USES)


def test_a_surrogate_needs_old_log_probs_only_if_it_uses_them():
    batch = batch_of(log_prob=[-1.0, -2.0], advantage=[1.0, 3.0]).exclude("old_log_prob")
    close(policy_loss(lambda step: o.Surrogate(step.advantage * step.log_prob))(batch)["total"], 3.5)
    for name in ("ratio", "log_ratio", "old_log_prob"):
        with pytest.raises(KeyError, match='"old_log_prob" is not in the batch'):
            policy_loss(lambda step, name=name: o.Surrogate(getattr(step, name)))(batch)


class Reporting:
    reports = ("longest",)

    def __call__(self, step):
        lengths = step.sequence_sum(torch.ones_like(step.ratio))
        return o.Surrogate(step.old_log_prob.exp() * step.log_prob, metrics={"longest": o.Max(lengths)})


def test_a_surrogate_sees_the_old_log_prob_and_sums_and_reports():
    batch = batch_of(log_prob=[[-1.0, -2.0, 5.0]], token_mask=torch.tensor([[1, 1, 0]]), advantage=[1.0])
    batch["old_log_prob"] = f64([[0.5, 0.25, 1]]).log()
    loss = o.Objective(None, terms=[o.PolicyTerm(Reporting(), name="mine")], layout=o.Tokens())
    out = loss(batch)
    assert (out["loss_mine"], out["mine_longest"]) == (0.5, 2) and set(out.keys()) == set(loss.out_keys)
    assert check_laws(Reporting(), laws=[2, 3, 5, 9, 14]).ok
    with pytest.raises(ValueError, match='"ESS" is taken'):
        policy_loss(
            lambda step: o.Surrogate(step.ratio, metrics={"ESS": o.Mean(step.ratio)}), layout=o.Tokens()
        )(batch)


def test_any_function_is_a_correction_and_a_list_multiplies():
    batch = batch_of(
        log_prob=[0.0, 0.0], advantage=[1.0, 3.0], trust=[0.5, 2.0], generation_log_prob=[-1.0, 0.0]
    )
    weights = [lambda step: step.read("trust") * step.ratio, o.Correction(max_weight=2.0)]
    out = o.Objective(None, terms=[o.PolicyTerm(o.Clip(), correction=weights)])(batch)
    close(out["total"], -(0.5 * 2 + 3 * 2) / 2)
    close(grad(out, batch["log_prob"]), [-0.5, -3])  # the weights are constants
    with pytest.raises(ValueError, match=r"correction gave shape \[2, 1\]"):
        o.Objective(None, terms=[o.PolicyTerm(o.Clip(), correction=lambda step: step.ratio[:, None])])(batch)


def test_a_cost_has_a_policy_term_and_a_critic_of_its_own():
    setup, critic = build("categorical"), linear("observation", "cost_value", 1).double()
    batch = setup.batch.update(
        {key: torch.randn(11, 1).double() for key in ("cost_value", "cost_to_go", "edge")}
    )
    cost = [
        o.PolicyTerm(o.Clip(None), advantage="edge", coef=-0.3, name="cost"),
        o.ValueTerm(critic, value="cost_value", target="cost_to_go", clip=0.1, name="cost_critic"),
    ]
    loss = o.Objective(setup.actor, terms=[o.PolicyTerm(o.Clip()), o.ValueTerm(setup.critic), *cost])
    out = loss(batch.select(*loss.in_keys, strict=False))
    layout = o.Steps(advantage="edge", state_value="cost_value", value_target="cost_to_go")
    alone = o.ppo(setup.actor, critic, clip=None, value_clip=0.1, layout=layout)(batch)
    same(out["loss_cost"], -0.3 * alone["loss_objective"])
    same(out["loss_cost_critic"], alone["loss_critic"])
    same(out["cost_critic_explained_variance"], alone["explained_variance"])
    same(out["loss_critic"], o.ppo(setup.actor, setup.critic)(batch)["loss_critic"])
    assert {"ESS", "cost_ESS", "explained_variance"} < set(out.keys()) <= set(loss.out_keys)


class Prediction(nn.Module):
    name, reports = "prediction", ()

    def __init__(self):
        super().__init__()
        self.head = Module(nn.Linear(WIDTH, 3).double(), ["hidden"], ["guess"])

    def reads(self, layout):
        return ["truth"]

    def forward(self, step):
        return o.TermOutput(
            (step.live("guess", through=self.head) - step.read_vector("truth")).square().sum(-1)
        )


@pytest.mark.compiles
def test_an_auxiliary_head_trains_the_trunk_and_keeps_the_laws():
    setup, term = build("shared_trunk"), Prediction()
    batch, trunk = setup.batch.set("truth", torch.randn(11, 3).double()), setup.actor.module[0].module
    loss = o.Objective(setup.actor, terms=[term])
    expected = (term.head.module(trunk(batch["observation"])) - batch["truth"]).square().sum(-1).mean()
    weights = (trunk[0].weight, term.head.module.weight)
    same(grad(loss(batch), *weights), torch.autograd.grad(expected, weights))
    assert check_laws(loss, batch).ok


def test_live_gives_what_the_actor_wrote_and_never_a_stored_copy():
    setup = build("shared_trunk")
    batch = setup.batch.set(("collector", "mask"), torch.arange(11) > 0)
    step, expected = (
        o.ppo(setup.actor, None).decisions(batch),
        setup.actor.module[0].module(batch["observation"]),
    )
    same(step.live("hidden")[1:], expected[1:])
    assert step.live("hidden").requires_grad and not step.live("hidden")[0].any()
    with pytest.raises(KeyError, match='The actor does not write "observation"'):
        step.live("observation")
    held = batch_of(log_prob=[0.0], features=f64([[1, 2]], grad=True))
    assert policy_loss().decisions(held).live("features") is held["features"]


def test_a_vector_is_per_agent_or_shared_and_keeps_its_integers():
    setup = build("agents_masked")
    batch = setup.batch.update({"state": torch.randn(7, 3), ("agents", "role"): torch.ones(7, 3, 2).long()})
    step, alive = o.mappo(setup.actor, None, layout=setup.layout).decisions(batch), batch["agents", "alive"]
    assert step.read_vector("state").equal(batch["state"][:, None] * alive[..., None])  # as wide as the team
    assert step.read_vector("role").equal(alive[..., None].expand(7, 3, 2).long())
    tokens = build_tokens().batch.set("shifted", torch.zeros(9, 7, 2))
    with pytest.raises(ValueError, match=r'"shifted" has shape \[9, 7, 2\].*do not shift'):
        o.grpo(None).decisions(tokens).read_vector("shifted")


def test_a_metric_of_ones_own_merges_across_parts():
    class Variance(Mean):
        @staticmethod
        def result(stats):
            return stats[1]

    loss = policy_loss(lambda step: o.Surrogate(step.ratio, metrics={"spread": Variance(step.advantage)}))
    batch = batch_of(log_prob=[0.0] * 3, advantage=[1.0, 2.0, 6.0])
    close(o.accumulate(loss, batch, micro_batch_size=2)["spread"], 14 / 3)
