import functools
import math

import pytest
import torch
import torch.distributions as D
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import TanhNormal

import objectives as o
from objectives.testing import check_laws
from tests.actors import build, stretched
from tests.tools import batch_of, close, f64, fixed_actor, grad, same

ECHO = TensorDictModule(torch.nn.Identity(), ["new"], ["state_value"])


def value_loss(**options):
    return o.Objective(None, terms=[o.ValueTerm(ECHO, **options)])


def test_value_clipping_takes_the_larger_error():
    new = f64([1.5, 0.5, 1.1], grad=True)
    batch = batch_of(new=new, state_value=[1.0] * 3, value_target=[2.0] * 3)
    out = value_loss(coef=3.0, clip=0.2)(batch)
    close(out["total"], 0.64 + 2.25 + 0.81)
    close(grad(out, new), [0, -3, -1.8])
    close(batch["state_value"], [1, 1, 1])


def test_value_clipping_without_stored_values_names_the_key():
    with pytest.raises(KeyError, match='"state_value" is not in the batch'):
        value_loss(clip=0.2)(batch_of(new=[1.0], value_target=[2.0]))


@pytest.mark.parametrize(("kind", "expected"), [("l2", 0.25 + 9), ("l1", 3.5), ("smooth_l1", 0.125 + 2.5)])
def test_value_distances(kind, expected):
    close(value_loss(coef=2.0, loss=kind)(batch_of(new=[1.5, -1], value_target=[1.0, 2]))["total"], expected)


def test_a_stored_value_never_stands_in_for_the_critics():
    critic = TensorDictModule(torch.nn.Identity(), ["new"], ["value"])
    batch = batch_of(new=[1.0], state_value=[1.0], value_target=[2.0])
    with pytest.raises(KeyError, match=r'critic does not write "state_value"; its out_keys are "value"'):
        o.Objective(None, terms=[o.ValueTerm(critic)])(batch)


def test_explained_variance_is_accurate_far_from_zero():
    target = 1e3 + torch.randn(50)
    new = target + 0.5 * torch.randn(50) + 2
    expected = 1 - (target - new).double().var() / target.double().var()
    close(value_loss()(batch_of(new=new, value_target=target))["explained_variance"], expected)


@pytest.mark.parametrize("rows", [1, 7])
def test_explained_variance_of_equal_targets_is_zero(rows):
    batch = batch_of(new=torch.randn(rows), value_target=torch.full((rows,), 0.7))
    assert value_loss()(batch)["explained_variance"] == 0


def test_one_central_value_serves_all_agents():
    setup = build("agents")
    batch = setup.batch.exclude(("agents", "state_value")).set("new", torch.randn(7, 1).double())
    expected = (batch["new"][:, None] - batch["agents", "value_target"]).square().mean() / 2
    same(o.mappo(setup.actor, ECHO)(batch)["loss_critic"], expected)


def test_the_entropy_bonus_has_a_gradient():
    actor, weights = fixed_actor(D.Categorical, logits=f64([0.8, 0.2]).log())
    out = o.Objective(actor, terms=[o.EntropyTerm(0.1)])(
        batch_of(observation=[0.0], action=torch.tensor([1]))
    )
    close(out["total"], -0.05)
    close(grad(out, weights["logits"]), [0.0222, -0.0222])


def test_entropy_coefficients_per_head_and_head_masks():
    setup = build("head_masks")
    heads = setup.actor.get_dist(setup.batch.copy()).dists
    tool, move = heads["tool"].entropy(), heads["move"].entropy().sum(-1) * setup.batch["moved"]
    out = o.ppo(setup.actor, None, entropy_coef={"tool": 0.1, "move": 0.03}, layout=setup.layout)(setup.batch)
    same(out["loss_entropy"], -(0.1 * tool + 0.03 * move).mean())
    same(out["entropy"], (tool + move).mean())


@pytest.mark.parametrize(("loc", "scale"), [(0.3, 0.1), (1.0, 1.0), (-2.0, 4.0), (9.0, 0.5)])
def test_tanh_entropy_and_its_gradient_match_a_large_sample(loc, scale):
    actor, weights = fixed_actor(TanhNormal, loc=f64([loc]), scale=f64([scale]))
    out = o.Objective(actor, terms=[o.EntropyTerm(1.0)])(batch_of(observation=[0.0], action=[[0.1]]))
    # Evenly spaced quantiles stand for the sample.
    z = D.Normal(0.0, 1.0).icdf((torch.arange(200_000).double() + 0.5) / 200_000)
    x = weights["loc"] + weights["scale"] * z
    expected = (D.Normal(weights["loc"], weights["scale"]).log_prob(x) + 2 * x.cosh().log()).mean()
    same(out["total"], expected, 1e-3)
    same(grad(out, *weights.values()), torch.autograd.grad(expected, list(weights.values())), 5e-3)


def test_wider_bounds_add_their_log_to_a_tanhs_entropy():
    entropies = []
    for kind in (TanhNormal, functools.partial(TanhNormal, low=-1.0, high=5.0)):
        loss = o.Objective(fixed_actor(kind, loc=f64([0.3]), scale=f64([1.0]))[0], terms=[o.EntropyTerm(1.0)])
        entropies.append(loss(batch_of(observation=[0.0], action=[[0.1]]))["entropy"])
    close(entropies[1] - entropies[0], math.log(3))


def test_an_entropy_without_closed_form_is_unbiased_also_after_the_policy_moved():
    actor, weights = fixed_actor(stretched, loc=f64(0.0), scale=f64(1.0))
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = actor(batch_of(observation=torch.zeros(400_000)))
        weights["loc"].fill_(0.3), weights["scale"].fill_(0.8)
    out = o.Objective(actor, terms=[o.EntropyTerm(1.0)])(batch)
    close(out["entropy"], 0.5 * math.log(2 * math.pi * math.e * 1.6**2), 0.01)
    close(torch.stack(grad(out, weights["loc"], weights["scale"])), [0, -1 / 0.8], 0.04)


@pytest.mark.parametrize("wide", ["new", "value_target"])
def test_float64_on_either_side_gives_a_float64_value_loss(wide):
    batch = batch_of(
        new=torch.tensor([1.5]), value_target=torch.tensor([2.0]), state_value=torch.tensor([1.0])
    )
    out = value_loss(coef=f64(2.0), clip=0.25)(batch.set(wide, batch[wide].double()))
    same(out["total"], f64(1.125))


def test_without_a_critic_the_batch_holds_the_live_value():
    new = f64([1.5, 0.5, 1.1, math.nan], grad=True)
    batch = batch_of(state_value=new, old_state_value=[1.0] * 4, value_target=[2.0] * 4)
    batch["collector", "mask"] = ~new.isnan()
    loss = o.Objective(None, terms=[o.ValueTerm(None, coef=3.0, clip=0.2)])
    out = loss(batch)
    close(out["total"], 0.64 + 2.25 + 0.81)
    close(grad(out, new), [0, -3, -1.8, 0])
    assert check_laws(loss, batch, laws=[2, 3, 5, 6, 9]).ok


def test_without_a_critic_the_actor_may_write_the_value():
    actor = TensorDictModule(lambda x: (x, 2 * x), ["x"], ["log_prob", "state_value"])
    batch = batch_of(x=f64([1.0], grad=True), state_value=[7.0], value_target=[5.0])
    close(o.Objective(actor, terms=[o.ValueTerm(None, coef=1.0)])(batch)["total"], 9)


def test_a_stored_value_is_not_taken_for_the_live_one():
    setup = build("categorical")
    with pytest.raises(ValueError, match='"state_value" has no gradient'):
        o.Objective(setup.actor, terms=[o.PolicyTerm(o.Clip()), o.ValueTerm(None)])(setup.batch)


def test_an_error_beyond_the_cap_has_no_gradient():
    new = f64([1.0, 5.0], grad=True)
    out = value_loss(coef=2.0, max_loss=4.0)(batch_of(new=new, value_target=[0.5, 0.0]))
    close(out["total"], 0.25 + 4)
    close(grad(out, new), [1, 0])


@pytest.mark.parametrize(
    "preset", [o.grpo, o.dapo, o.gspo, o.cispo, o.distill, functools.partial(o.dr_grpo, length=2)]
)
def test_the_token_presets_take_an_entropy_bonus(preset):
    batch = batch_of(log_prob=[[0.0, 0, 0]], entropy=[[1.0, 2, 9]], token_mask=[[1, 1, 0]], advantage=[1.0])
    close(preset(None, entropy_coef=0.1)(batch)["total"] - preset(None)(batch)["total"], -0.15)
