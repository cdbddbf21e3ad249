"""What a user's own term may rely on."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

import objectives as o
from tests.actors import build, build_tokens, linear
from tests.tools import batch_of, close, grad, same


def seen_by_a_term(setup, look, *others, **options):
    found = []

    class Spy:
        name = "spy"

        def __call__(self, step):
            found.append(look(step))
            return o.TermOutput(step.log_prob)

    o.Objective(setup.actor, terms=[*others, Spy()], layout=setup.layout, **options)(setup.batch)
    return found[0]


@pytest.mark.parametrize("kind", ["tokens", "composite"])
def test_everything_is_zero_where_a_decision_is_excluded(kind):
    setup = build_tokens() if kind == "tokens" else build(kind)
    real = torch.arange(len(setup.batch)) != 1
    setup.batch["collector", "mask"] = real
    valid = setup.batch["token_mask"] & real[:, None] if kind == "tokens" else real
    setup.batch["ref_log_prob"] = -torch.rand(valid.shape).double()

    def look(step):
        stored = [step.read("advantage"), step.read_log_prob("ref_log_prob"), step.old_log_prob]
        live = [step.log_prob, step.log_ratio, step.value(setup.critic), *step.entropies().values()]
        return [*stored, *live], step.sequence_sum(step.ratio * 0 + 1), step.sequence_mean(step.ratio * 0 + 2)

    tensors, lengths, means = seen_by_a_term(setup, look)
    assert all(torch.equal(tensor != 0, valid) for tensor in tensors)
    expected = valid.sum(1, keepdim=True).expand_as(valid) if kind == "tokens" else valid
    same([lengths, means], [expected.double(), 2 * (expected > 0).double()])


def test_each_critic_runs_once_whether_or_not_it_shares_the_trunk():
    setup, calls = build("shared_trunk"), []
    alone = TensorDictSequential(
        linear("observation", "hidden", 5), linear("hidden", "state_value", 1)
    ).double()
    expected = [critic(setup.batch.copy())["state_value"][:, 0] for critic in (setup.critic, alone, alone)]
    alone[1].module.register_forward_hook(lambda *_: calls.append(1))
    found = seen_by_a_term(
        setup, lambda step: [step.value(c) for c in (setup.critic, alone, alone)], o.ValueTerm(setup.critic)
    )
    same(found, expected)
    assert len(calls) == 1


@pytest.mark.parametrize("reduction", ["mean", "sequence_mean", "sequence_sum"])
def test_a_step_is_a_sequence_of_one(reduction):
    loss = o.Objective(None, terms=[o.PolicyTerm(o.Clip(None), ratio="sequence")], reduction=reduction)
    close(loss(batch_of(log_prob=[0.5, 0], advantage=[1.0, 3]))["total"], -(math.exp(0.5) + 3) / 2)


def test_a_weight_or_length_of_nothing_spoils_no_gradient_of_a_terms_own_parameter():
    class Learnt(torch.nn.Module):
        name = "learnt"

        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()).double())

        def forward(self, step):
            return o.TermOutput(self.scale * step.ratio)

    batch = batch_of(log_prob=[[0.0], [0.0]], token_mask=[[1], [0]], priority_weight=[2.0, math.nan])
    loss = o.Objective(None, terms=[Learnt()], layout=o.Tokens(), reduction="sequence_mean")
    close(grad(loss(batch), *loss.parameters()), 2)


def test_an_agent_group_without_an_agent_dimension_takes_it_from_its_entries():
    entries = {
        "log_prob": torch.zeros(2, 3, 1),
        "old_log_prob": torch.zeros(2, 3),
        "advantage": torch.ones(2, 3),
    }
    batch = TensorDict(agents={"own": entries}, batch_size=[2])
    layout = o.Agents(**{key: ("own", key) for key in entries})
    assert o.mappo(None, None, layout=layout)(batch)["num_valid"] == 6


def test_a_token_mask_may_have_a_trailing_one():
    batch = batch_of(log_prob=[[0.0, 0]], advantage=[2.0], token_mask=[[[1], [0]]])
    assert o.grpo(None)(batch)["num_valid"] == 1


def test_log_prob_error_reads_the_layouts_old_log_prob():
    batch = batch_of(
        log_prob=[[0.0]], before=[[-1.0]], generation_log_prob=[[0.0]], advantage=[1.0], token_mask=[[1]]
    )
    out = o.grpo(None, filters=[o.LogProbError(None)], layout=o.Tokens(old_log_prob="before"))(batch)
    close(out["max_seq_mult_prob_error"], math.e)


@pytest.mark.parametrize(
    ("make", "reads", "does_not"),
    [
        (
            lambda s: o.ppo(s.actor, None, kl=o.KL(0.1, estimator="exact")),
            ("params", "tool"),
            "generation_log_prob",
        ),
        (lambda s: o.ppo(s.actor, None, kl=o.KL(0.1)), "tool_log_prob", ("params", "tool")),
        (lambda s: o.grpo(None, correction=o.Correction()), "generation_log_prob", "ref_log_prob"),
        (lambda s: o.GAE(s.critic, gamma=1, lmbda=1), ("next", "observation"), "state_value"),
        (lambda s: o.GAE(None, gamma=1, lmbda=1), ("next", "state_value"), "observation"),
        (lambda s: o.TokenGAE(s.critic, gamma=1, lmbda=1), "observation", "state_value"),
        (lambda s: o.GroupAdvantage(), "group_id", "reward_baseline"),
    ],
)
def test_in_keys_list_what_is_read_and_nothing_else(make, reads, does_not):
    keys = make(build("composite")).in_keys
    assert reads in keys
    assert does_not not in keys


class Doubling(torch.nn.Module):
    def forward(self, x, y=None):
        return {"state_value": 2 * x} if y is None else x + y

    def triple(self, x):
        return 3 * x


@pytest.mark.parametrize(
    ("critic", "factor"),
    [
        (TensorDictModule(Doubling(), ["x"], ["state_value"]), 2),
        (TensorDictModule(Doubling(), ["x"], ["state_value"], method="triple"), 3),
        (TensorDictModule(Doubling(), {"x": "x", "twice": "y"}, ["state_value"], out_to_in_map=False), 3),
        (TensorDictModule(Doubling(), ["x"], ["state_value"], inplace=False), 2),
        (TensorDictModule(lambda x: (None, 4 * x), ["x"], ["_", "state_value"]), 4),
        (TensorDictModule(lambda group: 5 * group["x"], ["nested"], ["state_value"]), 5),
        (
            TensorDictSequential(
                TensorDictModule(lambda x: (x, 2 * x), ["x"], ["_", ("nested", "x")]),
                TensorDictModule(lambda group: 3 * group["x"], ["nested"], ["state_value"]),
            ),
            6,
        ),
    ],
)
def test_every_kind_of_tensordict_module_runs_as_it_would_alone(critic, factor):
    x = torch.tensor([1.0, math.nan], requires_grad=True)
    batch = batch_of(
        x=x, twice=2 * x, nested={"x": x}, value_target=[0.0, 0], collector={"mask": torch.tensor([1, 0])}
    )
    out = o.Objective(None, terms=[o.ValueTerm(critic, coef=1.0, loss="l1")])(batch)
    close(out["total"], factor)


@pytest.mark.parametrize("wrap", [lambda module: module, TensorDictSequential])
def test_hooks_on_a_tensordict_module_are_called(wrap):
    setup, calls = build("shared_trunk"), []
    critic = wrap(linear("observation", "state_value", 1).double())
    critic.register_forward_pre_hook(lambda *_: calls.append(1))
    o.ppo(setup.actor, critic)(setup.batch)
    assert len(calls) == 1
