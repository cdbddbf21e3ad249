"""The actors and critics that TorchRL's losses take, as they are at each call."""

import copy

import pytest
import torch
import torch.distributions as D
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential, set_composite_lp_aggregate
from torch import nn
from torchrl import modules as rl
from torchrl import objectives as theirs
from torchrl.data import Bounded

import objectives as o
from objectives import compat as ours
from tests.actors import KINDS, WIDTH, build, composite, linear, normal, single
from tests.compat.torchrl.sides import SINGLE, agree, result, total, with_next
from tests.scoring.test_first_ratio import acted, located
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")


def collected(actor, critic, size=9):
    with torch.no_grad(), rl.set_recurrent_mode(True):
        batch = critic(actor(TensorDict(observation=torch.randn(size, WIDTH), batch_size=[size])))
        for weight in actor.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return batch.update({"advantage": torch.randn(size, 1), "value_target": torch.randn(size, 1)})


def with_trunk():
    policy = single(normal("hidden"), rl.IndependentNormal)
    value = rl.ValueOperator(nn.Linear(WIDTH, 1), ["hidden"])
    both = rl.ActorValueOperator(linear("observation", "hidden", WIDTH), policy, value)
    return both, collected(both.get_policy_operator(), both.get_value_head())


def trunk_gradient(loss, both, batch):
    weight = both.module[0].module.weight
    return torch.autograd.grad(loss(batch)["loss_critic"], weight, materialize_grads=True)[0]


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"head_masks"}))
def test_every_actor_gives_the_policy_and_value_losses_of_an_objective(kind):
    setup = build(kind)
    with set_composite_lp_aggregate(kind.endswith("aggregated")):
        loss = ours.ClipPPOLoss(setup.actor, setup.critic, critic_coeff=0.5, loss_critic_type="l2").double()
        if kind == "agents_masked":
            loss.loss_mask_key = ("agents", "alive")
        found = loss(setup.batch)
    expected = o.ppo(setup.actor, setup.critic, layout=setup.layout)(setup.batch)
    keys = ("loss_objective", "loss_critic", "kl_approx", "clip_fraction", "ESS", "explained_variance")
    same(found.select(*keys), expected.select(*keys), 1e-6)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize("critic", ["get_value_head", "get_value_operator"])
def test_a_shared_trunk_gets_torchrls_gradient(critic, separate, stored):
    both, batch = with_trunk()
    networks = both.get_policy_operator(), getattr(both, critic)()
    batch = batch if stored else batch.exclude("hidden")
    agree(lambda library: library.ClipPPOLoss(*networks, separate_losses=separate), batch, tolerance=1e-5)
    assert (
        trunk_gradient(ours.ClipPPOLoss(*networks, separate_losses=separate), both, batch).any() != separate
    )


def test_separate_losses_spares_the_trunk_when_not_functional_too():
    both, batch = with_trunk()
    networks = both.get_policy_operator(), both.get_value_operator()
    loss = ours.PPOLoss(*networks, separate_losses=True, functional=False)
    assert not trunk_gradient(loss, both, batch).any()
    same(result(loss, batch), result(theirs.PPOLoss(*networks, separate_losses=True), batch), 1e-5)


def test_a_value_head_reads_the_live_features_and_not_the_delayed_actors():
    both, batch = with_trunk()
    networks = both.get_policy_operator(), both.get_value_head()
    expected = trunk_gradient(theirs.PPOLoss(*networks), both, batch)
    same(trunk_gradient(ours.PPOLoss(*networks, delay_actor=True), both, batch), expected, 1e-6)


class Plain(nn.Linear):
    """Has `get_dist`, and nothing else of a TensorDict module."""

    def __init__(self, *tokens):
        super().__init__(WIDTH, 4 * torch.Size(tokens).numel())
        self.tokens = tokens

    def get_dist(self, batch):
        return D.Categorical(logits=self(batch["observation"]).unflatten(-1, (*self.tokens, 4)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("tokens", [(), (3,), (2, 3)])
@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss"])
def test_a_plain_module_with_get_dist_has_a_ratio_for_each_token(name, tokens, reduction):
    actor, batch = Plain(*tokens), TensorDict(observation=torch.randn(7, WIDTH), batch_size=[7])
    action = actor.get_dist(batch).sample()
    old = actor.get_dist(batch).log_prob(action).detach() + 0.3 * torch.randn(action.shape)
    batch.update({"action": action, "action_log_prob": old, "advantage": torch.randn(7, 1)})
    bare = result(getattr(ours, name)(actor, None, reduction=reduction), batch)
    actor.in_keys = ["observation"]  # which TorchRL needs
    same(result(getattr(ours, name)(actor, None, reduction=reduction), batch), bare)
    agree(lambda library: getattr(library, name)(actor, None, reduction=reduction), batch, but=["ESS"])


def test_a_log_prob_that_was_stored_as_a_sum_over_tokens_gives_one_ratio():
    actor, batch = Plain(3), TensorDict(observation=torch.randn(7, WIDTH), batch_size=[7])
    dist = actor.get_dist(batch)
    action = dist.sample()
    old = dist.log_prob(action).sum(-1).detach() - 0.1
    batch.update({"action": action, "action_log_prob": old, "advantage": torch.ones(7, 1)})
    out = ours.PPOLoss(actor, None)(batch)
    same([out["loss_objective"], out["entropy"]], [-torch.tensor(0.1).exp(), dist.entropy().sum() / 7], 1e-5)


def test_the_features_of_a_bare_normal_are_summed_in_the_ratio_the_entropy_and_the_kl():
    setup = build("unsummed_normal")
    found = ours.KLPENPPOLoss(setup.actor, None, beta=0.5)(setup.batch)
    expected = o.ppo(setup.actor, None, clip=None, entropy_coef=0.01, kl=o.KL(0.5, estimator="exact"))
    same(total(found), expected(setup.batch)["total"], 1e-6)


def test_the_choices_of_a_probabilistic_actors_one_head_share_a_ratio():
    network = torch.nn.Sequential(torch.nn.Linear(WIDTH, 12), torch.nn.Unflatten(-1, (3, 4)))
    actor = single(TensorDictModule(network, ["observation"], ["logits"]), D.Categorical)
    batch = actor(
        TensorDict(observation=torch.randn(7, WIDTH), advantage=torch.ones(7, 1), batch_size=[7])
    ).detach()
    batch["action_log_prob"] += torch.tensor([0.5, -0.5, -0.1])
    out = ours.ClipPPOLoss(actor, None)(batch)
    assert out["clip_fraction"] == 0 and out["loss_objective"].item() == pytest.approx(-1.10517, abs=1e-4)


def mixture(loc, scale):
    """Has neither an entropy nor `rsample`."""
    return D.MixtureSameFamily(D.Categorical(logits=torch.zeros_like(loc)), D.Normal(loc, scale))


@pytest.mark.parametrize("name", SINGLE)
def test_drawn_entropies_have_torchrls_names_and_values_and_a_true_gradient(name):
    actor, critic = composite((D.Categorical, mixture)), linear("observation", "state_value", 1)
    batch, coefficients = collected(actor, critic), {"tool_log_prob": 0.5, "move_log_prob": 0.25}
    found, expected = (
        result(getattr(library, name)(actor, critic, entropy_coeff=coefficients), batch)
        for library in (ours, theirs)
    )
    same(found[::2], expected[::2], 1e-5)
    loss = getattr(ours, name)(actor, critic, entropy_coeff={"tool_entropy": 1.0, "move_entropy": 0.0})
    exact, weight = -actor.get_dist(batch.copy())["tool"].entropy().mean(), next(actor.parameters())
    same(*(torch.autograd.grad(x, weight) for x in (loss(batch)["loss_entropy"], exact)), 1e-6)


def test_the_drawn_entropy_of_a_head_without_rsample_has_the_right_gradient_on_average():
    actor = composite((D.Categorical, lambda loc, scale: mixture(loc[..., :1], scale[..., :1])))
    batch = collected(actor, linear("observation", "state_value", 1))
    options = {"entropy_coeff": {"tool_log_prob": 0.0, "move_log_prob": 1.0}, "samples_mc_entropy": 20_000}
    found = ours.PPOLoss(actor, None, **options)(batch)["loss_entropy"]
    exact = -actor.get_dist(batch.copy())["move"].component_distribution.entropy().mean()
    bias = list(actor.parameters())[-1]
    same(*(torch.autograd.grad(x, bias) for x in (found, exact)), 0.04)


def test_a_critic_may_give_a_tensordict_of_values():
    keys = [("state_value", "gain"), ("state_value", "cost")]
    critic = TensorDictModule(
        nn.Sequential(nn.Linear(WIDTH, 2), rl.NormalParamExtractor()), "observation", keys
    )
    actor = single(linear("observation", "logits", 4), D.Categorical)
    batch = collected(actor, critic)
    batch["value_target"] = batch["state_value"].apply(torch.randn_like)
    batch["state_value"] = batch["state_value"] + 0.3
    found, expected = (side.PPOLoss(actor, critic).loss_critic(batch.clone()) for side in (ours, theirs))
    same(found[0], expected[0], 1e-6)
    found = ours.PPOLoss(actor, critic, clip_value=0.1).loss_critic(batch)
    assert found[1].to_dict() == {"gain": 1, "cost": 1}
    assert set(found[2].keys()) == {"gain", "cost"}


@pytest.mark.parametrize("functional", [True, False])
@pytest.mark.parametrize("change", ["part", "weight", "actor_network", "critic_network"])
def test_a_replaced_network_or_part_is_used_and_trained(change, functional):
    setup, other = with_next("categorical"), build("categorical")
    batch = setup.batch.exclude("advantage")
    loss = ours.ClipPPOLoss(setup.actor, setup.critic, functional=functional)
    loss(batch)
    if change == "part":
        setup.actor.module[0] = other.actor.module[0]
    elif change == "weight":
        setup.critic.module.weight = other.critic.module.weight
    else:
        setattr(loss, change, getattr(other, change.removesuffix("_network")))
    actor = other.actor if change == "part" else loss.actor_network  # TorchRL would run the old part
    expected = theirs.ClipPPOLoss(actor, loss.critic_network, functional=functional)
    assert set(loss.parameters()) == set(expected.parameters())
    same(result(loss, batch), result(expected, batch), 1e-6)
    assert set(loss.state_dict()) == set(expected.state_dict())


def test_a_replaced_part_is_refused_under_delay_actor():
    setup = build("categorical")
    loss = ours.ClipPPOLoss(setup.actor, setup.critic, delay_actor=True)
    setup.actor.module[0] = copy.deepcopy(setup.actor.module[0])
    with pytest.raises(ValueError, match="delay_actor"):
        loss(setup.batch)


def test_weights_that_are_lent_to_the_loss_are_used():
    setup = build("categorical")
    loss = ours.PPOLoss(setup.actor, setup.critic)
    with TensorDict.from_module(loss, as_module=True).apply(torch.zeros_like).to_module(loss):
        same(loss(setup.batch)["entropy"], torch.tensor(4.0).double().log())


def test_a_value_that_the_actor_writes_too_is_clipped_around_the_stored_one():
    value = linear("observation", "state_value", 1)
    actor = single(TensorDictSequential(value, linear("observation", "logits", 4)), D.Categorical, ["logits"])
    batch = collected(actor, value)
    found = ours.ClipPPOLoss(actor, value, clip_value=0.01, loss_critic_type="l2", critic_coeff=0.5)(batch)
    same(found["loss_critic"], o.ppo(actor, value, value_clip=0.01)(batch)["loss_critic"], 1e-6)
    assert found["value_clip_fraction"] > 0.5


def test_an_actor_that_writes_its_log_prob_needs_no_distribution():
    actor = TensorDictModule(nn.Sequential(nn.Linear(WIDTH, 1), nn.Flatten(0)), "observation", "log_prob")
    batch = collected(actor, linear("observation", "state_value", 1))
    batch["action_log_prob"] = batch["log_prob"]
    ratio = (actor(batch.copy())["log_prob"] - batch["log_prob"]).exp()
    expected = -(ratio * batch["advantage"][:, 0]).mean()
    same(ours.PPOLoss(actor, None, entropy_bonus=False)(batch)["loss_objective"], expected, 1e-6)
    with pytest.raises(ValueError, match="entropy_bonus=False"):
        ours.PPOLoss(actor, None)(batch)


def test_actions_may_be_stored_under_other_keys():
    setup = build("composite")
    loss = ours.PPOLoss(setup.actor, setup.critic)
    expected = loss(setup.batch)
    loss.set_keys(action=["taken_tool", "taken_move"])
    same(loss(setup.batch.rename_key_("tool", "taken_tool").rename_key_("move", "taken_move")), expected)


def test_a_replaced_part_is_saved_and_loaded_before_any_call():
    setup, other = build("categorical"), build("categorical")
    saving, loading = (ours.PPOLoss(each.actor, None) for each in (setup, other))
    for each in (setup, other):
        each.actor.module[0] = linear("observation", "logits", 4)
    loading.load_state_dict(saving.state_dict())
    same(list(other.actor.parameters()), list(setup.actor.parameters()))


def test_a_lazy_stack_is_read_like_a_dense_one():
    setup = build("composite")
    loss, batch = ours.ClipPPOLoss(setup.actor, setup.critic), setup.batch
    batch["collector", "mask"] = torch.arange(11) < 9
    same(loss(lazy_stack(list(batch.unbind(0)))), loss(batch.lock_()))


def test_rows_of_unequal_lengths_are_padded_as_in_torchrl():
    actor = Plain(3)
    actor.in_keys = ["observation"]
    rows = [
        TensorDict(
            observation=torch.randn(WIDTH),
            action=torch.randint(4, (length,)),
            action_log_prob=-torch.rand(length),
            advantage=torch.randn(length, 1),
        )
        for length in (3, 2)
    ]
    agree(lambda library: library.ClipPPOLoss(actor, None), lazy_stack(rows), but=["ESS"])


@pytest.mark.parametrize("kind", [rl.TanhNormal, type("Mine", (rl.TanhNormal,), {})])
def test_any_saturated_tanh_has_a_ratio_of_one(kind):
    actor = single(located(6, 1), kind, safe_tanh=False)
    loss = ours.ClipPPOLoss(actor, None, clip_epsilon=1e-3, entropy_bonus=False)
    assert loss(acted(actor))["clip_fraction"] == 0


def test_a_normal_action_that_the_actor_clips_after_scoring_it_is_refused():
    options = {"distribution_class": rl.IndependentNormal, "safe": True, "return_log_prob": True}
    actor = rl.ProbabilisticActor(located(0, 1), ["loc", "scale"], spec=Bounded(-1, 1, (2,)), **options)
    with pytest.raises(ValueError, match="safe=True"):
        ours.ClipPPOLoss(actor, None)(acted(actor))
