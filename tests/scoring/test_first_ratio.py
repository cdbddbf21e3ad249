"""Before any update the ratio is 1, on whatever a collector stored."""

import pytest
import torch
import torch.distributions as D
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictSequential, set_composite_lp_aggregate
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl import modules as rl
from torchrl.data import Bounded, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, set_exploration_type

import objectives as o
from objectives.networks import make_actor
from objectives_envs import Golf
from tests import rollouts
from tests.actors import single
from tests.tools import close, grad, same
from tests.versions import ClipPPOLoss

pytestmark = pytest.mark.filterwarnings("ignore")
LOSSES = {
    "ppo": lambda actor: o.ppo(actor, None, clip=1e-3),
    "drop-in": lambda actor: ClipPPOLoss(actor, None, clip_epsilon=1e-3, entropy_bonus=False),
}


def acted(actor, size=400):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return actor(
            TensorDict(observation=torch.zeros(size, 4), advantage=torch.randn(size, 1), batch_size=[size])
        )


def located(loc, scale, *prefix):
    network = nn.Sequential(nn.Linear(4, 4), rl.NormalParamExtractor("exp"))
    network[0].bias.data = torch.tensor([loc, -loc, scale, scale]).float()
    network[0].bias.data[2:].log_()
    return Module(network, ["observation"], [(*prefix, "loc"), (*prefix, "scale")])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("loc", "scale"), [(6, 1), (4, 0.02), (30, 1), (0, 9)])
@pytest.mark.parametrize(
    "options", [{}, {"low": 100.0, "high": 101.0}, {"tanh_loc": True, "upscale": 9.0}, {"event_dims": 0}]
)
def test_a_saturated_tanh_has_a_ratio_of_one(loss, loc, scale, options):
    actor = single(located(loc, scale), rl.TanhNormal, **options)
    batch, loss = acted(actor), LOSSES[loss](actor)
    assert loss(batch.select(*o.ppo(actor, None).in_keys, strict=False))["clip_fraction"] == 0


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("aggregate", [False, True])
def test_so_has_one_head_of_a_composite_action(loss, aggregate):
    tool = Module(nn.Linear(4, 3), ["observation"], [("params", "tool", "logits")])
    with set_composite_lp_aggregate(aggregate):
        heads = {"distribution_map": {"tool": D.Categorical, "move": rl.TanhNormal}}
        network = TensorDictSequential(tool, located(6, 1, "params", "move"))
        actor = rl.ProbabilisticActor(
            network,
            ["params"],
            distribution_class=CompositeDistribution,
            distribution_kwargs=heads,
            return_log_prob=True,
        )
        assert LOSSES[loss](actor)(acted(actor))["clip_fraction"] == 0


def test_after_an_update_a_saturated_ratio_is_that_of_the_two_normals():
    actor = single(located(6, 1), rl.TanhNormal)
    batch = acted(actor)
    old = rl.TanhNormal(batch["loc"], batch["scale"]).log_prob(batch["action"])
    actor[0].module[0].bias.data[:2] *= 0.95
    expected = actor.get_dist(batch.clone()).log_prob(batch["action"]) - old
    close(o.ppo(actor, None).decisions(batch).log_ratio, expected.detach(), 1e-3)


def remembered(kind, **options):
    env, actor, critic = rollouts.recurrent(kind=kind, **options)
    batch = rollouts.collect(env, TensorDictSequential(actor, critic), 16, skip=1)
    return actor, critic, o.GAE(critic, gamma=0.9, lmbda=0.8)(batch)


def from_buffer(batch):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    buffer.extend(batch.reshape(-1))
    return buffer.sample(40)


ORDERS = {
    "shuffled": lambda batch: batch.reshape(-1)[torch.randperm(batch.numel())],
    "shuffled into rows": lambda batch: batch.reshape(-1)[torch.randperm(batch.numel())].reshape(6, -1),
    "flattened": lambda batch: batch.reshape(-1).exclude("collector"),
    "from a buffer": from_buffer,
    "from a buffer, without next": lambda batch: from_buffer(batch.exclude("next")),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("kind", "options"), [(rl.GRUModule, {}), (rl.LSTMModule, {}), (rl.GRUModule, {"python_based": True})]
)
def test_a_recurrent_actor_has_a_ratio_of_one_in_any_order(loss, order, kind, options):
    actor, _, batch = remembered(kind, **options)
    assert LOSSES[loss](actor)(ORDERS[order](batch))["clip_fraction"] == 0


def test_so_has_the_memory_of_make_actor():
    env = Golf(4)
    actor = make_actor(env, memory="gru")
    for weight in actor.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    batch = rollouts.roll(env, actor, 12).set("advantage", torch.ones(4, 12))
    assert LOSSES["ppo"](actor)(ORDERS["shuffled"](batch))["clip_fraction"] == 0


def test_steps_in_order_keep_their_gradient_through_time_and_shuffled_ones_their_values():
    actor, critic, batch = remembered(rl.GRUModule)
    loss, weights = o.ppo(actor, critic), [*actor.parameters(), *critic.parameters()]
    needed = batch.select(*loss.in_keys, strict=False)
    with rl.set_recurrent_mode(True):
        ratio = (actor.get_dist(batch.clone()).log_prob(batch["action"]) - batch["action_log_prob"]).exp()
        error = critic(batch.clone())["state_value"] - batch["value_target"]
    expected = {"total": -(ratio * batch["advantage"][..., 0]).mean() + 0.5 * error.square().mean()}
    expected_gradient = grad(expected, *weights)
    for stored in (needed, needed.reshape(-1)):
        same(grad(loss(stored), *weights), expected_gradient, 1e-4)
    mixed = ORDERS["shuffled"](needed)
    same(loss(mixed)["total"], expected["total"], 1e-4)
    same(o.accumulate(loss, mixed, micro_batch_size=7)["total"], expected["total"].detach(), 1e-4)


def test_a_recurrent_actor_is_refused_without_its_state_or_any_sign_of_order():
    actor, _, batch = remembered(rl.GRUModule)
    loss = o.ppo(actor, None)
    with pytest.raises(ValueError, match='lacks its state "memory_state"'):
        loss(batch.exclude("memory_state"))
    with pytest.raises(ValueError, match=r'Keep \("next", "memory_state"\)'):
        loss(ORDERS["shuffled"](batch).exclude("next"))


class Cell(nn.GRUCell):
    """Takes one step whatever the mode, and forgets at `is_init`."""

    def forward(self, seen, state, is_init):
        state = super().forward(seen, state * ~is_init)
        return state[..., :2], state


def test_a_memory_that_takes_single_steps_is_left_alone():
    memory = Module(Cell(4, 6), ["observation", "state", "is_init"], ["logits", ("next", "state")])
    actor = single(memory, D.Categorical, ["logits"])
    batch = TensorDict(
        observation=torch.randn(9, 4), state=torch.randn(9, 6), advantage=torch.ones(9), batch_size=[9]
    )
    batch = actor(batch.set("is_init", torch.zeros(9, 1, dtype=torch.bool))).detach()
    assert LOSSES["ppo"](actor)(batch)["clip_fraction"] == 0


LAYERS = [nn.Dropout(0.1), nn.AlphaDropout(0.1), nn.BatchNorm1d(8), rl.BatchRenorm1d(8), nn.RReLU()]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_layer_that_depends_on_the_mode_is_refused_wherever_a_ratio_is_used(layer):
    actor = rollouts.pole_actor(layer).eval()
    batch = acted(actor)
    penalty = o.Objective(actor, terms=[o.KLTerm(o.KL(0.1), against="old")])
    users = [*(make(actor) for make in LOSSES.values()), penalty, o.Rescore(actor)]
    assert users[0](batch)["clip_fraction"] == 0
    actor.train()
    for user in users:
        with pytest.raises(ValueError, match=rf"{type(layer).__name__} module.0.module.1 .*actor.eval\(\)"):
            user(batch.clone())
    for term in (o.PolicyTerm(o.Reinforce()), o.PolicyTerm(o.Clip(), ratio="on_policy")):
        loss = o.Objective(actor, terms=[term, o.EntropyTerm(0.1)])
        assert set(loss(batch).keys()) == set(loss.out_keys)


def test_dropout_that_is_off_or_stored_with_the_step_is_not_refused():
    stored = rl.ConsistentDropoutModule(0.5, in_keys="hidden")
    layers = (
        Module(nn.Linear(4, 8), ["observation"], ["hidden"]),
        stored,
        Module(nn.Linear(8, 2), ["hidden"], ["logits"]),
    )
    for actor in (
        rollouts.pole_actor(nn.Dropout(0.0)),
        single(TensorDictSequential(*layers), D.Categorical, ["logits"]),
    ):
        assert LOSSES["ppo"](actor)(acted(actor))["clip_fraction"] == 0


def test_a_subclass_of_tanh_normal_has_a_ratio_of_one_too():
    actor = single(located(6, 1), type("Mine", (rl.TanhNormal,), {}))
    loss = LOSSES["ppo"](actor)
    assert loss(acted(actor).select(*loss.in_keys, strict=False))["clip_fraction"] == 0


def test_a_normal_action_that_the_actor_clips_after_scoring_it_is_refused():
    def actor(kind):
        options = {"spec": Bounded(-1, 1, (2,)), "safe": True, "return_log_prob": True}
        return rl.ProbabilisticActor(located(0, 1), ["loc", "scale"], distribution_class=kind, **options)

    with pytest.raises(ValueError, match="safe=True"):
        o.ppo(actor(rl.IndependentNormal), None)
    squashed = actor(rl.TanhNormal)
    assert LOSSES["ppo"](squashed)(acted(squashed))["clip_fraction"] == 0
