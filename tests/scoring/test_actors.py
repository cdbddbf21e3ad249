import math

import pytest
import torch
import torch.distributions as D
from tensordict import TensorDict
from tensordict.nn import set_composite_lp_aggregate
from torchrl import modules as rl
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ClipPPOLoss

import objectives as o
from objectives.scoring.heads import Head, closed_form
from tests.actors import KINDS, build
from tests.tools import batch_of, close, f64, fixed_actor, grad, same
from tests.versions import drop_ins


@pytest.mark.parametrize("kind", KINDS)
def test_unchanged_weights_give_a_ratio_of_one_and_no_kl(kind):
    setup = build(kind, drift=0)
    out = o.ppo(setup.actor, None, clip=1e-7, kl=o.KL(1.0, estimator="exact"), layout=setup.layout)(
        setup.batch
    )
    close(torch.stack([out[key] for key in ("clip_fraction", "kl_approx", "kl", "ESS")]), [0, 0, 0, 1], 1e-7)


@pytest.mark.parametrize(
    "kind",
    [
        "categorical",
        "one_hot",
        "masked",
        "independent_normal",
        "tanh_normal",
        "composite",
        "shared_trunk",
        "agents",
        "recurrent",
    ],
)
@pytest.mark.parametrize("value_clip", [None, 0.125])
def test_loss_gradients_and_metrics_equal_torchrls(kind, value_clip):
    setup = build(kind, drift=0.3 if kind in ("categorical", "one_hot", "masked") else 0.1)
    bonus = 0.0 if kind in ("tanh_normal", "agents") else 0.125  # TorchRL draws at random for those
    ours = o.ppo(
        setup.actor, setup.critic, clip=0.25, entropy_coef=bonus, value_clip=value_clip, layout=setup.layout
    )
    options = {
        "entropy_bonus": bonus > 0,
        "entropy_coeff": bonus,
        "critic_coeff": 0.5,
        "clip_value": value_clip,
    }
    peer = ClipPPOLoss(
        setup.actor, setup.critic, clip_epsilon=0.25, loss_critic_type="l2", functional=False, **options
    )
    if kind in ("agents", "recurrent"):
        drop_ins()  # an older TorchRL has other metrics there
    if kind == "agents":
        peer.set_keys(
            advantage=("agents", "advantage"),
            value_target=("agents", "value_target"),
            value=("agents", "state_value"),
        )
    out, theirs = ours(setup.batch), peer.double()(setup.batch)
    assert 0 < out["clip_fraction"] < 1
    for key in set(out.keys()) & set(theirs.keys()):
        if theirs[key].numel() == 1:  # TorchRL reduces ESS over the first dimension only
            same(out[key], theirs[key].reshape(()), 1e-7)
    theirs["total"] = sum(value for key, value in theirs.items() if key.startswith("loss"))
    same(grad(out, *ours.parameters()), grad(theirs, *ours.parameters()), 1e-7)


def make_head(kind, arguments):
    options = {name for name in arguments if name in ("low", "high", "tanh_loc")}
    form = closed_form(kind, arguments.keys() - options, options)
    return form(**arguments) if form else Head(kind(**arguments))


def arguments(kind):
    if "Categorical" not in kind.__name__:
        bounds = {"low": f64([-2.0, 0]), "high": f64([1.0, 5])} if kind is rl.TanhNormal else {}
        return {"loc": torch.randn(6, 3, 2).double(), "scale": 0.3 + torch.rand(2).double(), **bounds}
    mask = {"mask": (torch.arange(72).reshape(6, 3, 4) % 3) > 0} if "Masked" in kind.__name__ else {}
    return {"logits": torch.randn(6, 3, 4).double(), **mask}


@pytest.mark.parametrize(
    "kind",
    [
        D.Categorical,
        D.OneHotCategorical,
        D.Normal,
        rl.MaskedCategorical,
        rl.OneHotCategorical,
        rl.MaskedOneHotCategorical,
        rl.IndependentNormal,
        rl.TanhNormal,
    ],
)
def test_closed_forms_equal_the_distribution_objects(kind):
    live, old = arguments(kind), arguments(kind)
    leaves = [live[key].requires_grad_() for key in ("logits", "loc", "scale") if key in live]
    fast, plain, before = make_head(kind, live), kind(**live), kind(**old)
    assert type(fast) is not Head
    action = before.sample()
    assert fast.action_shape == action.shape
    pairs = [(fast.log_prob(action), plain.log_prob(action))]
    if kind is rl.TanhNormal:
        plain, before = plain.base_dist, before.base_dist
    else:
        pairs.append((fast.entropy(), plain.entropy()))
    pairs.append((fast.kl_from(make_head(kind, old)), D.kl_divergence(before, plain)))
    for pair in pairs:
        found, wanted = (x.reshape(18, -1).sum(1) * torch.arange(18) / 18 for x in pair)
        same(found, wanted)
        same(
            *(
                torch.autograd.grad(x.sum(), leaves, retain_graph=True, materialize_grads=True)
                for x in (found, wanted)
            )
        )


def test_a_subclass_or_an_unknown_option_gets_no_closed_form():
    class Sharper(D.Categorical):
        def __init__(self, logits):
            super().__init__(logits=2 * logits)

    close(make_head(Sharper, {"logits": f64([0.0, 1])}).log_prob(torch.tensor(0)), -math.log(1 + math.e**2))
    options = {"loc": f64([9.0]), "scale": f64([1.0]), "tanh_loc": True}
    same(
        make_head(rl.TanhNormal, options).log_prob(f64([0.5])), rl.TanhNormal(**options).log_prob(f64([0.5]))
    )


def test_autoregressive_heads_are_conditioned_on_the_stored_action():
    setup = build("autoregressive")
    batch, (first, _, second, _) = setup.batch, setup.actor.module
    tool = D.Categorical(logits=first.module(batch["observation"]))
    move = D.Normal(*second.module(batch["observation"], batch["tool"]))
    live = tool.log_prob(batch["tool"]) + move.log_prob(batch["move"]).sum(-1)
    exact = D.kl_divergence(D.Categorical(logits=batch["logits"]), tool)
    exact = exact + D.kl_divergence(D.Normal(batch["loc"], batch["scale"]), move).sum(-1)
    out = o.ppo(setup.actor, None, kl=o.KL(1.0, estimator="exact"))(batch)
    same(out["kl_approx"], (batch["tool_log_prob"] + batch["move_log_prob"] - live).mean())
    same(out["kl"], exact.mean())


def test_exact_kl_falls_back_to_an_estimate_only_for_the_head_without_a_closed_form():
    setup = build("no_closed_form")
    old, live = setup.actor.build_dist_from_params(setup.batch), setup.actor.get_dist(setup.batch.copy())
    gap = live["move"].log_prob(setup.batch["move"]).sum(-1) - setup.batch["move_log_prob"].sum(-1)
    expected = D.kl_divergence(old["tool"], live["tool"]) + gap.exp() - 1 - gap
    same(o.ppo(setup.actor, None, kl=o.KL(1.0, estimator="exact"))(setup.batch)["kl"], expected.mean())


def test_a_masked_head_is_left_out_of_its_steps():
    setup = build("head_masks")
    batch, idle = setup.batch, ~setup.batch["moved"]
    live = setup.actor.get_dist(batch.copy())
    tool = batch["tool_log_prob"] - live["tool"].log_prob(batch["tool"])
    move = (batch["move_log_prob"] - live["move"].log_prob(batch["move"])).sum(-1)
    batch["move"][idle] = batch["move_log_prob"][idle] = math.nan
    loss = o.ppo(setup.actor, None, entropy_coef=0.1, kl=o.KL(0.1, estimator="exact"), layout=setup.layout)
    same(loss(batch)["kl_approx"], (tool + move * ~idle).mean())
    assert not any(g.any() for g in grad(loss(batch[idle]), *setup.actor.module[0][1].parameters()))


@pytest.mark.parametrize("kind", ["categorical", "autoregressive"])
@pytest.mark.parametrize("garbage", [-100, 999])
def test_an_out_of_range_action_at_a_masked_step_is_harmless(kind, garbage):
    setup = build(kind)
    loss, batch = (
        o.ppo(setup.actor, setup.critic),
        setup.batch.set(("collector", "mask"), torch.arange(11) > 0),
    )
    expected = loss(batch[1:])
    batch["action" if kind == "categorical" else "tool"][0] = garbage
    same(loss(batch), expected)


def test_a_flagged_step_still_feeds_a_recurrent_actor():
    setup = build("recurrent", drift=0)
    batch = setup.batch.set("mask_sample", (torch.arange(6) == 2).expand(5, 6))
    out = o.ppo(setup.actor, None, clip=1e-9)(batch)
    assert (out["clip_fraction"], out["num_valid"]) == (0, 25)


def test_a_shared_trunk_runs_once():
    setup, calls = build("shared_trunk"), []
    setup.actor[0].module.register_forward_hook(lambda *_: calls.append(1))
    o.ppo(setup.actor, setup.critic, entropy_coef=0.1, kl=o.KL(0.1, estimator="exact"))(setup.batch)
    assert len(calls) == 1


def test_a_stored_action_that_would_broadcast_is_fitted_or_refused():
    setup = build("categorical")
    loss, action = o.ppo(setup.actor, None), setup.batch["action"]
    same(loss(setup.batch.copy().set("action", action[:, None])), loss(setup.batch))
    with pytest.raises(ValueError, match=r'"action" has shape \[11, 4\], but its distribution draws \[11\]'):
        loss(setup.batch.set("action", torch.nn.functional.one_hot(action, 4)))


@pytest.mark.parametrize("loc", [9.5, -30.0])
def test_rescoring_gives_a_saturated_tanh_a_first_ratio_of_one(loc):
    actor, weights = fixed_actor(rl.TanhNormal, loc=[loc], scale=[1.0])
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = actor(batch_of(observation=torch.zeros(32), advantage=torch.ones(32)))
    loss = o.ppo(actor, None, entropy_coef=0.1)
    batch = batch.exclude("loc", "scale")
    batch["action_log_prob"] += 1  # as when the collector scored the draw before the tanh
    assert loss(batch)["clip_fraction"] > 0.5
    out = loss(o.Rescore(actor)(batch))
    assert (out["kl_approx"], out["clip_fraction"]) == (0, 0)
    assert all(g.isfinite().all() and g.any() for g in grad(out, *weights.values()))


@pytest.mark.parametrize("kind", KINDS)
def test_rescoring_makes_the_live_policy_the_old_one(kind):
    setup = build(kind)
    shapes = {key: value.shape for key, value in setup.batch.items(True, True)}
    batch = o.Rescore(setup.actor, layout=setup.layout)(setup.batch)
    assert {key: value.shape for key, value in batch.items(True, True)} == shapes
    o.Rescore(setup.actor, layout=setup.layout, into="ref_log_prob")(batch)
    terms = [
        o.PolicyTerm(o.Clip(1e-9)),
        o.KLTerm(o.KL(1.0, estimator="exact"), against="old"),
        o.KLTerm(o.KL(1.0), name="ref"),
    ]
    out = o.Objective(setup.actor, terms=terms, layout=setup.layout)(batch)
    close(torch.stack([out[key] for key in ("clip_fraction", "kl", "ref")]), [0, 0, 0], 1e-12)


@pytest.mark.parametrize("kind", [rl.MaskedCategorical, rl.MaskedOneHotCategorical])
def test_forbidden_actions_give_no_nan_and_no_gradient(kind):
    actor, weights = fixed_actor(D.Categorical, logits=f64([1.0, 5, 0]))
    actor = rl.ProbabilisticActor(actor[0], ["logits", "mask"], distribution_class=kind, return_log_prob=True)
    action = torch.tensor([0, 1]) if kind is rl.MaskedCategorical else torch.eye(3)[:2].long()
    allowed = torch.tensor([[True, False, True], [False] * 3])  # the second step is padding
    batch = batch_of(
        observation=[0.0] * 2, mask=allowed, action=action, logits=[[0.0] * 3] * 2, advantage=[1.0] * 2
    )
    batch.update({"action_log_prob": f64([0, math.nan]), "collector": {"mask": torch.tensor([True, False])}})
    out = o.ppo(actor, None, clip=None, entropy_coef=5.0, kl=o.KL(5.0, estimator="exact"))(batch)
    close(out["kl_approx"], 0.3133)
    close(out["entropy"], 0.5822)
    close(out["kl"], math.log(0.5) + (0.3133 + 1.3133) / 2)
    gradient = grad(out, weights["logits"])
    assert gradient.isfinite().all()
    assert gradient[1] == 0 != gradient[0]


def test_half_precision_logits_are_normalised_in_float32():
    actor, _ = fixed_actor(D.Categorical, logits=torch.tensor([8, 7.5, -4.25], dtype=torch.bfloat16))
    batch = o.Rescore(actor)(batch_of(observation=[0.0], action=torch.tensor([2])))
    assert batch["action_log_prob"].dtype is torch.float32
    close(batch["action_log_prob"], [-12.7241])


def test_either_setting_of_aggregation_gives_the_same_loss():
    results = []
    for kind, setting in (("aggregated", True), ("aggregated", False), ("composite", True)):
        torch.manual_seed(1)
        setup = build(kind)
        assert ("sample_log_prob" in setup.batch) == (kind == "aggregated")
        with set_composite_lp_aggregate(setting):
            results.append(o.ppo(setup.actor, setup.critic, entropy_coef=0.1)(setup.batch))
    same(results[0], results[1])
    same(results[0], results[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tanh_action_on_the_edge_is_scored_as_torchrl_does_in_float32(dtype):
    actor, _ = fixed_actor(rl.TanhNormal, loc=[6.0], scale=[1.0])
    action = torch.tensor([[1.0], [-1.0], [0.75]], dtype=dtype)
    found = o.Rescore(actor)(batch_of(observation=torch.zeros(3), action=action))["action_log_prob"]
    same(found, rl.TanhNormal(torch.tensor([6.0]), 1.0).log_prob(action.float()), 1e-5)


@pytest.mark.parametrize(
    ("given", "dtype"), [("logits", torch.bool), ("logits", torch.float32), ("probs", torch.long)]
)
def test_one_hot_actions_of_any_dtype(given, dtype):
    probs = f64([0.2, 0.5, 0.3])
    actor, _ = fixed_actor(rl.OneHotCategorical, **{given: probs if given == "probs" else probs.log()})
    batch = batch_of(observation=[0.0] * 2, action=torch.eye(3)[[2, 0]].to(dtype))
    same(o.Rescore(actor)(batch)["action_log_prob"], probs[[2, 0]].log())


def test_every_action_in_range_reaches_later_heads_unchanged_at_a_masked_step():
    setup, seen = build("autoregressive"), []
    setup.actor[2].module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].tolist()))
    batch = setup.batch[:6].update({"tool": torch.arange(-1, 5), "collector": {"mask": torch.zeros(6)}})
    o.ppo(setup.actor, None)(batch)
    assert seen == [[0, 0, 1, 2, 3, 3]]


@pytest.mark.parametrize(("kind", "key"), [("composite", "move"), ("nested", ("action", "move"))])
@pytest.mark.parametrize("dtype", [torch.long, torch.bool])
def test_a_continuous_action_that_lost_its_fractions_is_refused(kind, key, dtype):
    setup = build(kind)
    batch = setup.batch.set(key, setup.batch[key].to(dtype))
    with pytest.raises(ValueError, match=f'"move".? has dtype {dtype}, but its head is continuous'):
        o.ppo(setup.actor, None)(batch)


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        (lambda loc: D.Independent(D.Normal(loc, 1.0), 1), True),
        (lambda loc: rl.TruncatedNormal(loc, loc + 1), True),
        (lambda loc: D.OneHotCategoricalStraightThrough(logits=loc), False),
        (lambda loc: type("Unknown", (D.Normal,), {"support": D.Distribution.support})(loc, 1, False), False),
        (lambda loc: type("Unstated", (D.Normal,), {"support": None})(loc, 1, False), False),
    ],
    ids=["independent", "truncated", "straight through", "of unknown support", "of no stated support"],
)
def test_whole_numbers_are_refused_only_by_a_distribution_known_to_be_continuous(kind, refused):
    actor, _ = fixed_actor(kind, loc=[0.1, 0.3])
    batch = TensorDict(observation=torch.zeros(3), action=torch.tensor([[0, 1]] * 3), batch_size=[3])
    if refused:
        with pytest.raises(ValueError, match="its head is continuous"):
            o.Rescore(actor)(batch)
    else:
        expected = kind(f64([0.1, 0.3])).log_prob(f64([0, 1])).sum()
        close(o.Rescore(actor)(batch)["action_log_prob"][0].sum(), expected)
