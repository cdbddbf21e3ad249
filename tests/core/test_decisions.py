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
        (lambda s: o.grpo(None), "log_prob", "entropy"),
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


def test_a_term_that_is_not_zero_at_excluded_decisions_is_still_masked():
    class One:
        name = "one"

        def __call__(self, step):
            return o.TermOutput(step.ratio.float(), {"row": o.Mean(step.sequence_sum(step.ratio)[:, :1])})

    batch = batch_of(log_prob=[[0.0] * 3] * 2, advantage=[1.0, 3], token_mask=[[1, 1, 0], [1, 0, 0]])
    out = o.Objective(None, terms=[One(), o.PolicyTerm(o.Clip())], layout=o.Tokens())(batch)
    close(torch.stack([out["loss_one"].double(), out["loss_objective"], out["row"]]), [1, -5 / 3, 5 / 3])


def test_every_agent_counts_in_its_steps_sequence_when_nothing_is_masked():
    group = TensorDict(
        log_prob=torch.zeros(2, 3),
        old_log_prob=torch.zeros(2, 3),
        advantage=torch.ones(2, 3),
        batch_size=[2, 3],
    )
    loss = o.Objective(None, terms=[o.PolicyTerm(o.Clip())], layout=o.Agents(), reduction="sequence_mean")
    close(loss(TensorDict(agents=group, batch_size=[2]))["total"], -1)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_network_gets_zero_for_what_is_not_finite_at_an_excluded_decision_only(bad):
    """The global state is as wide as there are agents, and the second agent is dead in the first step."""
    seen, spoilt = [], torch.tensor([[1.0, bad], [bad, 4], [5, 6]])
    alive = torch.tensor([[1, 0], [0, 0], [1, 1]])
    group = TensorDict(own=spoilt, alive=alive, value_target=torch.ones(3, 2), batch_size=[3, 2])
    batch = TensorDict(
        agents=group, state=spoilt, each=spoilt[..., None], deep={"er": {"state": spoilt}}, batch_size=[3]
    )
    reads = [("agents", "own"), "each", "state", "deep"]
    critic = TensorDictModule(
        lambda *inputs: seen.extend(inputs) or inputs[0], reads, [("agents", "state_value")]
    )
    o.Objective(None, terms=[o.ValueTerm(critic)], layout=o.Agents(mask="alive"))(batch)
    per_agent, per_step = torch.tensor([[1.0, 0], [0, 4], [5, 6]]), torch.tensor([[1.0, bad], [0, 4], [5, 6]])
    found = [seen[0], seen[1][..., 0], seen[2], seen[3]["er", "state"]]
    torch.testing.assert_close(found, [per_agent, per_agent, per_step, per_step], equal_nan=True)


def test_a_token_input_is_made_finite_per_token():
    critic = TensorDictModule(lambda x: x.sum(1, keepdim=True).expand_as(x), ["x"], ["state_value"])
    batch = batch_of(x=[[2.0, math.nan]], value_target=[[0.0, 0]], token_mask=[[1, 0]])
    close(o.Objective(None, terms=[o.ValueTerm(critic)], layout=o.Tokens())(batch)["total"], 2)


def test_what_a_module_wrote_reaches_the_next_unchanged_at_an_excluded_decision():
    """An attention bias of -inf on the prompt gives the value 2; were it made 0, the value would be 5."""
    critic = TensorDictSequential(
        TensorDictModule(torch.log, ["seen"], ["bias"]),
        TensorDictModule(
            lambda bias, x: (bias.softmax(1) * x).sum(1, keepdim=True).expand_as(x),
            ["bias", "x"],
            ["state_value"],
        ),
    )
    batch = batch_of(x=[[8.0, 2]], seen=[[0.0, 1]], value_target=[[0.0, 0]], token_mask=[[0, 1]])
    loss = o.Objective(None, terms=[o.ValueTerm(critic, coef=1.0, loss="l1")], layout=o.Tokens())
    close(loss(batch)["total"], 2)


def test_a_network_may_read_text_and_an_integer_of_any_width_under_a_mask():
    critic = TensorDictModule(lambda x, text, ids: x + ids.sum(-1), ["x", "text", "ids"], ["state_value"])
    batch = batch_of(x=[2.0, math.nan], ids=torch.tensor([[1, 3], [5, 7]]), value_target=[0.0, 0])
    batch.update({"text": "words", "collector": {"mask": torch.tensor([1, 0])}})
    close(o.Objective(None, terms=[o.ValueTerm(critic, coef=1.0, loss="l1")])(batch)["total"], 6)


def test_a_module_may_hand_the_next_an_object_that_is_no_tensor():
    critic = TensorDictSequential(
        TensorDictModule(lambda x: torch.distributions.Normal(3 * x, 1.0), ["x"], ["belief"]),
        TensorDictModule(lambda belief: belief.mean, ["belief"], ["state_value"]),
    )
    batch = batch_of(x=[1.0, 4], value_target=[0.0, 0])
    close(o.Objective(None, terms=[o.ValueTerm(critic, coef=1.0, loss="l1")])(batch)["total"], 7.5)


def test_a_half_precision_value_is_compared_in_float32():
    critic = TensorDictModule(torch.nn.Identity(), ["x"], ["state_value"])
    batch = batch_of(log_prob=[0.0], x=torch.ones(1, dtype=torch.bfloat16))
    setup = type("Setup", (), {"actor": None, "layout": o.Steps(), "batch": batch})
    assert seen_by_a_term(setup, lambda step: step.value(critic)).dtype is torch.float32


def test_a_network_with_too_many_outputs_fails_as_in_tensordict():
    critic = TensorDictModule(lambda x: (x, x), ["x"], ["state_value"])
    with pytest.raises(RuntimeError, match="more tensors"):
        o.Objective(None, terms=[o.ValueTerm(critic)])(batch_of(x=[1.0], value_target=[1.0]))


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.long, False), (torch.bfloat16, True)]
)
def test_a_networks_own_error_is_not_blamed_on_a_sound_input(dtype, autocast):
    critic = linear("x", "state_value", 1)
    batch = batch_of(x=torch.ones(2, 99, dtype=dtype), value_target=[1.0, 1])
    with torch.autocast("cpu", enabled=autocast), pytest.raises(RuntimeError, match="mat1 and mat2"):
        o.Objective(None, terms=[o.ValueTerm(critic)])(batch)


def test_a_batch_with_only_nested_entries_can_be_counted_and_split():
    entries = {
        "log_prob": torch.zeros(3, requires_grad=True),
        "old_log_prob": torch.zeros(3),
        "advantage": torch.ones(3),
    }
    loss = o.ppo(None, None, layout=o.Steps(**{key: ("my", key) for key in entries}))
    close(o.accumulate(loss, TensorDict(my=entries, batch_size=[3]), micro_batch_size=2)["total"], -1)


def test_a_half_precision_term_is_reduced_in_float32():
    class Half:
        name = "half"

        def __call__(self, step):
            return o.TermOutput(step.log_prob.bfloat16())

    close(o.Objective(None, terms=[Half()])(batch_of(log_prob=[1.0, 0, 0]))["total"].double(), 1 / 3, 1e-7)


def test_entries_on_two_devices_are_named():
    batch = batch_of(log_prob=[0.0], advantage=torch.ones(1, device="meta"))
    with pytest.raises(ValueError, match='"advantage" is on meta, but "log_prob" is on cpu'):
        o.ppo(None, None)(batch)


def test_a_batch_with_a_device_and_integer_entries_may_be_empty():
    setup = build_tokens()
    assert o.grpo(setup.actor)(setup.batch.to("cpu")[:0])["total"] == 0


def test_text_beside_a_networks_inputs_is_left_alone():
    critic = TensorDictModule(lambda group: group["inner", "x"], ["group"], ["state_value"])
    batch = batch_of(value_target=[0.0, 0], collector={"mask": torch.tensor([1, 0])})
    batch["group"] = {"inner": {"x": torch.tensor([2.0, math.nan])}, "name": "text"}
    loss = o.Objective(None, terms=[o.ValueTerm(critic)])
    close(loss(batch)["total"], 2)
    assert loss(batch[:0])["total"] == 0


def test_a_network_that_returns_no_tensor_is_named():
    critic = TensorDictModule(lambda x: "text", ["x"], ["state_value"])
    with pytest.raises(KeyError, match="must write a tensor"):
        o.Objective(None, terms=[o.ValueTerm(critic)])(batch_of(x=[1.0], value_target=[1.0]))


def test_a_plain_torch_module_is_not_taken_for_a_critic():
    with pytest.raises(ValueError, match="must be a TensorDict module"):
        o.ValueTerm(torch.nn.Linear(1, 1))


def test_a_dtype_is_blamed_outside_autocast_and_float64_inside_it():
    loss = o.Objective(None, terms=[o.ValueTerm(linear("x", "state_value", 1))])
    for dtype, autocast in ((torch.bfloat16, False), (torch.float64, True)):
        with torch.autocast("cpu", enabled=autocast), pytest.raises(ValueError, match=f"has dtype {dtype}"):
            loss(batch_of(x=torch.ones(2, 5, dtype=dtype), value_target=[1.0, 1]))


def test_counts_are_on_the_entries_device_when_the_batch_names_none():
    batch = batch_of(log_prob=torch.zeros(2, device="meta"))
    assert o.ppo(None, None).count(batch).decisions.is_meta
