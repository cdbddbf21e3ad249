"""Where the loss looks for each head's action and old log-prob."""

import functools
import math

import pytest
import torch
import torch.distributions as D
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    set_composite_lp_aggregate,
)
from torchrl.modules import ProbabilisticActor

import objectives as o
from tests.actors import build, build_tokens, composite, linear, normal, single
from tests.tools import batch_of, close, fixed_actor, grad, same


def policy(actor, batch, **keys):
    return o.ppo(actor, None, layout=o.Steps(**keys))(batch)


def old_keys(actor, layout=o.Steps()):
    return [key for key in o.ppo(actor, None, layout=layout).in_keys if "log_prob" in str(key)]


def one_head_composite():
    options = {"distribution_map": {"tool": D.Categorical}}
    network = linear("observation", ("params", "tool", "logits"), 4)
    return ProbabilisticActor(
        network,
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def two_draws(*parameters):
    modules = []
    for action, logits in zip("ab", parameters, strict=True):
        draw = ProbabilisticTensorDictModule(
            {"logits": logits}, [action], distribution_class=D.Categorical, return_log_prob=True
        )
        modules += [linear("observation", logits, 4), draw]
    return ProbabilisticTensorDictSequential(*modules, return_composite=True)


def test_the_aggregated_log_prob_is_read_only_where_it_is_the_joint_one():
    with set_composite_lp_aggregate(True):
        both, lone, plain = composite(), one_head_composite(), single(normal("observation"), D.Normal)
        opaque = composite(make=lambda options: lambda params: CompositeDistribution(params, **options))
        chained = two_draws("first", "second")
    for actor in (both, lone, plain, opaque):
        assert old_keys(actor) == ["sample_log_prob"]
    assert old_keys(both, o.Steps(old_log_prob="sample_log_prob")) == ["sample_log_prob"]
    for actor in (both, opaque):
        assert old_keys(actor, o.Steps(head_masks={"move": "moved"})) == ["tool_log_prob", "move_log_prob"]
    assert old_keys(lone, o.Agents())[1:] == ["tool_log_prob"]
    assert old_keys(plain, o.Agents())[1:] == ["sample_log_prob"]
    with pytest.raises(ValueError, match='share "sample_log_prob"'):
        old_keys(chained)


def test_keys_named_per_head_follow_the_order_that_the_actor_lists():
    setup = build("autoregressive")
    assert setup.actor.dist_sample_keys == ["move", "tool"]
    expected = policy(setup.actor, setup.batch)
    for head in ("move", "tool"):
        setup.batch.rename_key_(head, f"my_{head}").rename_key_(f"{head}_log_prob", f"old_{head}")
    same(
        policy(
            setup.actor, setup.batch, action=["my_move", "my_tool"], old_log_prob=["old_move", "old_tool"]
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"old_log_prob": "tool_log_prob"}, "need a log-prob each"),
        ({"old_log_prob": "joint", "head_masks": {"move": "moved"}}, "a log-prob per head"),
        ({"action": "taken"}, "needs a key for each"),
    ],
)
def test_one_key_cannot_stand_for_two_heads(keys, message):
    with pytest.raises(ValueError, match=message):
        o.ppo(composite(), None, layout=o.Steps(**keys))


def test_a_lone_head_may_be_renamed_unsummed_and_masked():
    setup = build("unsummed_normal")
    batch, masks = setup.batch.set("on", torch.rand(4, 5) < 0.5), {"head_masks": {"action": "on"}}
    expected = policy(setup.actor, batch, old_log_prob="action_log_prob", **masks)
    same(
        policy(setup.actor, batch.rename_key_("action_log_prob", "then"), old_log_prob="then", **masks),
        expected,
    )


def test_a_joint_old_log_prob_is_blanked_before_a_sequence_is_averaged():
    setup = build("aggregated")
    setup.batch["sample_log_prob"][0] = math.nan
    setup.batch["collector", "mask"] = torch.arange(11) > 0
    step = o.ppo(setup.actor, None)
    assert step._decisions(*step._select(setup.batch)).old_log_prob[0] == 0


def test_an_exact_kl_refuses_heads_that_overwrite_each_others_parameters():
    actor = two_draws("logits", "logits")
    with pytest.raises(ValueError, match="keys of its own"):
        o.ppo(actor, None, kl=o.KL(0.1, estimator="exact"))(
            actor(batch_of(observation=torch.randn(3, 5), advantage=[1.0] * 3))
        )


def test_an_actor_with_a_get_dist_of_its_own():
    class Own(TensorDictModuleBase):
        def __init__(self):
            super().__init__()
            self.in_keys, self.out_keys, self.dist_sample_keys = ["observation"], ["action"], ["action"]

        def get_dist(self, batch):
            return D.Poisson(batch["observation"])

    batch = o.Rescore(Own())(batch_of(observation=[2.0], action=[3.0]))
    close(batch["action_log_prob"], [3 * math.log(2) - 2 - math.log(6)])
    rounded = Own()
    rounded.get_dist = lambda batch: D.Categorical(logits=batch["observation"])
    half = batch_of(observation=torch.ones(1, 3).bfloat16(), action=torch.tensor([2]))
    assert o.Rescore(rounded)(half)["action_log_prob"].dtype is torch.float32


def test_a_module_that_writes_its_log_prob_may_also_have_a_get_dist():
    actor = linear("observation", "log_prob", 1)
    actor.get_dist = None
    batch = o.Rescore(actor)(batch_of(observation=torch.randn(3, 5)))
    same(batch["old_log_prob"], actor.module(batch["observation"])[:, 0].detach())


def test_a_partial_with_positional_arguments_keeps_them():
    actor, _ = fixed_actor(functools.partial(D.Normal, torch.tensor(1.0)), scale=1.0)
    close(o.Rescore(actor)(batch_of(observation=[0.0], action=[1.0]))["action_log_prob"], [-0.9189])


def test_a_head_that_is_off_gets_no_nan_gradient_from_its_own_distribution():
    actor, weights = fixed_actor(D.Beta, concentration1=0.5, concentration0=2.0)
    batch = batch_of(
        observation=[0.0] * 2,
        action=torch.tensor([0.3, 0]),
        action_log_prob=[0.0] * 2,
        advantage=[1.0] * 2,
        on=[1, 0],
    )
    assert all(
        g.isfinite() for g in grad(policy(actor, batch, head_masks={"action": "on"}), *weights.values())
    )


def test_rescore_writes_zero_at_excluded_decisions_and_float32_for_half_precision():
    setup = build("beta")
    batch = o.Rescore(setup.actor)(setup.batch.set(("collector", "mask"), torch.arange(11) > 0))
    assert not batch["action_log_prob"][0].any()
    tokens = build_tokens(dtype=torch.bfloat16)
    live = tokens.actor(tokens.batch.copy())["log_prob"].detach().float()
    same(
        o.Rescore(tokens.actor, layout=o.Tokens())(tokens.batch)["old_log_prob"],
        live * tokens.batch["token_mask"],
        0,
    )


def test_a_summed_old_log_prob_of_a_head_with_features_is_a_blanked_constant():
    setup = build("head_masks")
    expected, batch = o.ppo(setup.actor, None, layout=setup.layout)(setup.batch), setup.batch
    summed = batch["move_log_prob"].sum(-1).masked_fill(~batch["moved"], math.nan).requires_grad_()
    out = o.ppo(setup.actor, None, layout=setup.layout)(batch.set("move_log_prob", summed))
    same(out, expected)
    assert not grad(out, summed).any()


def test_a_parameter_that_the_agents_share_gets_no_nan_from_a_masked_step():
    loc, scale = torch.zeros(2, 3, 1, requires_grad=True), torch.ones(2, 1, 1, requires_grad=True)
    network = TensorDictModule(lambda x: (loc * 1, scale * x), ["x"], [("agents", "loc"), "scale"])
    actor = single(network, D.Normal, action=("agents", "action"))
    ones = torch.ones(2, 3, 1)
    group = {
        "action": ones,
        "action_log_prob": -ones,
        "advantage": ones,
        "alive": torch.tensor([[1, 0, 1], [0, 0, 0]]),
    }
    batch = batch_of(x=torch.tensor([1.0, 0]).view(2, 1, 1), agents=group)
    gradients = grad(o.mappo(actor, None, clip=None, layout=o.Agents(mask="alive"))(batch), loc, scale)
    assert all(g.isfinite().all() for g in gradients)
    assert gradients[0][..., 0].bool().tolist() == [[True, False, True], [False] * 3]


def test_a_head_that_is_off_may_have_a_scale_of_zero():
    scale = torch.tensor([1.0, 0], requires_grad=True)
    actor = single(TensorDictModule(lambda x: (x, scale * 1), ["x"], ["loc", "scale"]), D.Normal)
    batch = batch_of(x=[1.0, 1], action=[0.5, 0.5], action_log_prob=[-1.0, -1], advantage=[1.0, 1], on=[1, 0])
    assert grad(policy(actor, batch, head_masks={"action": "on"}), scale)[1] == 0


def test_a_nested_heads_log_prob_lies_beside_its_action():
    with set_composite_lp_aggregate(True):
        actor = composite(nest=("action",))
    found = old_keys(actor, o.Steps(head_masks={("action", "move"): "moved"}))
    assert found == [("action", "tool_log_prob"), ("action", "move_log_prob")]


def test_a_categorical_action_may_be_stored_as_a_float():
    actor, _ = fixed_actor(D.Categorical, logits=[0.0, 0.0])
    close(o.Rescore(actor)(batch_of(observation=[0.0], action=[1.0]))["action_log_prob"], [-math.log(2)])


def test_a_custom_log_prob_key_is_found():
    actor = ProbabilisticActor(
        linear("observation", "logits", 4), ["logits"], distribution_class=D.Categorical, log_prob_key="mine"
    )
    assert "mine" in o.ppo(actor, None).in_keys


def test_a_stored_action_that_later_heads_read_is_a_constant():
    first, second = (
        ProbabilisticTensorDictModule({"loc": loc, "scale": "scale"}, [key], distribution_class=D.Normal)
        for loc, key in (("observation", "a"), ("shifted", "b"))
    )
    shift = TensorDictModule(lambda a, observation: a + observation, ["a", "observation"], ["shifted"])
    actor = ProbabilisticTensorDictSequential(first, shift, second, return_composite=True)
    stored, observation = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    batch = batch_of(observation=observation, scale=[1.0], a=stored, b=[3.0], advantage=[1.0])
    out = o.Objective(actor, terms=[o.PolicyTerm(o.Reinforce())])(batch)
    assert [g.item() for g in grad(out, stored, observation)] == [0, -3]
