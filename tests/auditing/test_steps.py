"""Faults planted in a pipeline of environment, collector and GAE."""

import math

import pytest
import torch
import torch.distributions as D
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import modules as rl
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives.value import GAE as TorchRLGAE

import objectives as o
from objectives.networks import make_actor
from objectives_envs import Golf, make_env
from tests.actors import KINDS, build, single
from tests.tools import same
from tests.versions import ClipPPOLoss, Collector, drop_ins

pytestmark = pytest.mark.filterwarnings("ignore")


def collect(policy, env=None, steps=24):
    env = env or make_env("CartPole-v1", num_envs=4)
    env.set_seed(0)
    collector = Collector(env, policy, frames_per_batch=4 * steps, auto_register_policy_transforms=True)
    return next(iter(collector))


def critic_for(rollout):
    return rl.ValueOperator(nn.Linear(rollout["observation"].shape[-1], 1), ["observation"])


def torchrls_gae(rollout):
    """It takes the stored order for granted."""
    return TorchRLGAE(gamma=0.9, lmbda=0.8, value_network=critic_for(rollout))


def checks(actor, rollout, **options):
    critic = critic_for(rollout)
    report = o.audit(o.ppo(actor, critic, **options), o.GAE(critic, gamma=0.9, lmbda=0.8)(rollout))
    return {finding.check: finding.message for finding in report.findings}


def pole(*middle, kind=D.Categorical, inputs=None):
    last = nn.Linear(16, 2)
    nn.init.normal_(last.weight)
    return single(
        Module(nn.Sequential(nn.Linear(4, 16), *middle, last), ["observation"], ["logits"]), kind, inputs
    )


def moved(actor, by=0.05):
    with torch.no_grad():
        for weight in actor.parameters():
            weight += by * torch.randn_like(weight)
    return actor


@pytest.fixture
def golf():
    env = Golf(4)
    actor = make_actor(env)
    return actor, collect(actor, env)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_batch_raises_no_alarm(kind):
    setup = build(kind, drift=0, dtype=torch.float32)
    loss = o.ppo(setup.actor, setup.critic, entropy_coef=0.1, kl=o.KL(0.1), layout=setup.layout)
    report = o.audit(loss, setup.batch)
    assert report.ok, report
    assert repr(report) == "Audit: no findings."


@pytest.mark.parametrize(
    ("layer", "name"), [(lambda: nn.Dropout(0.3), "dropout"), (lambda: nn.BatchNorm1d(16), "batch_norm")]
)
@pytest.mark.parametrize("now_training", [True, False])
def test_dropout_and_batch_norm(layer, name, now_training):
    actor = pole(layer())
    rollout = collect(actor)
    found = checks(actor.train(now_training), rollout.reshape(-1))
    assert list(found) == [name]
    assert "module.0.module.1" in found[name]


def test_a_temperature_on_one_side():
    actor = pole()
    found = checks(actor, collect(single(actor[0], lambda logits: D.Categorical(logits=logits / 0.6))))
    assert list(found) == ["temperature"]
    assert "0.6 times" in found["temperature"]


@pytest.mark.parametrize("kept", [True, False])
def test_an_action_mask_that_is_not_replayed(kept):
    actor = pole()
    allow = Module(
        lambda x: torch.stack([x[..., 2] < 0.02, x[..., 2] > -0.02], -1), ["observation"], ["allowed"]
    )
    acting = single(
        TensorDictSequential(allow, actor[0]), rl.MaskedCategorical, {"logits": "logits", "mask": "allowed"}
    )
    rollout = collect(acting)
    found = checks(actor, rollout if kept else rollout.exclude("allowed"))
    assert list(found) == ["action_mask"]
    assert ('"allowed"' in found["action_mask"]) == kept


def test_a_stored_action_that_its_mask_forbids_and_a_mask_that_allows_nothing():
    setup = build("masked", drift=0)
    loss, batch = o.ppo(setup.actor, None), setup.batch
    batch["allowed"][4] = torch.arange(4) != batch["action"][4]
    assert "[forbidden_action]" in repr(o.audit(loss, batch))
    assert "first at [4]" in o.audit(loss, batch).findings[0].message
    batch["allowed"][4] = False
    assert "may allow nothing" in o.audit(loss, batch).findings[0].message
    assert o.audit(loss, batch.set(("collector", "mask"), torch.arange(11) != 4)).ok


def test_a_saturated_tanh():
    network = nn.Sequential(nn.Linear(3, 2), rl.NormalParamExtractor())
    nn.init.constant_(network[0].bias, 6.0)
    actor = single(Module(network, ["observation"], ["loc", "scale"]), rl.TanhNormal, low=-2.0, high=2.0)
    rollout = collect(actor, make_env("Pendulum-v1", num_envs=4))
    assert not checks(actor, rollout)
    drop_ins()  # an older TorchRL scores the stored action, and leaves no gap
    rollout = rollout.exclude("loc", "scale")
    assert list(checks(actor, rollout)) == ["saturated_tanh"]
    assert not checks(actor, o.Rescore(actor)(rollout))


def test_recurrent_steps_shuffled_or_without_their_state():
    drop_ins()  # an older collector adds no primer
    memory = rl.GRUModule(4, 8, in_key="observation", out_key="memory")
    actor = single(
        TensorDictSequential(memory, Module(nn.Linear(8, 2), ["memory"], ["logits"])),
        D.Categorical,
        ["logits"],
    )
    rollout = collect(moved(actor, 0.5))
    assert not checks(actor, rollout)
    loss = o.ppo(actor, None)
    assert o.audit(loss, rollout.reshape(-1)[torch.randperm(96)]).ok
    (finding,) = o.audit(loss, rollout[:, 5:].exclude("recurrent_state")).findings
    assert finding.check == "recurrent" and "lacks its state" in finding.message


@pytest.mark.parametrize("parameters_stored", [True, False])
def test_stale_weights(parameters_stored):
    actor = pole(nn.Tanh())
    rollout = collect(actor)
    assert list(checks(moved(actor), rollout if parameters_stored else rollout.exclude("logits"))) == [
        "stale_weights"
    ]


@pytest.mark.parametrize("how", ["stored", "autocast"])
def test_half_precision_noise(how):
    actor = pole(nn.Tanh())
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        rollout = collect(actor)
    if how == "stored":
        rollout["action_log_prob"] = rollout["action_log_prob"].bfloat16()
    assert list(checks(actor, rollout)) == ["half_precision"]


def test_otherwise_the_head_and_the_figure_are_named(golf):
    actor, rollout = golf
    rollout["action", "power"] = rollout["action", "power"].clamp(-0.5, 0.5)
    found = checks(actor, rollout)
    assert list(found) == ["ratio"]
    assert found["ratio"].startswith('The head ("action", "power")')
    assert "the worst ratio is" in found["ratio"]
    assert "changed after the draw" in found["ratio"]


@pytest.mark.parametrize("key", ["observation", "advantage", ("action", "aim_log_prob")])
def test_non_finite_values_are_named_by_key_unless_masked(golf, key):
    actor, rollout = golf
    rollout = o.GAE(critic_for(rollout), gamma=0.9, lmbda=0.8)(
        rollout.exclude(("next", "mask_sample"), "mask_sample")
    )
    rollout[key][2, 3] = -math.inf
    (finding,) = o.audit(o.ppo(actor, None), rollout).findings
    assert finding.check == "non_finite"
    assert f'"{key if isinstance(key, str) else key[-1]}"' in finding.message
    assert "[2, 3" in finding.message
    rollout["collector", "mask"] = torch.arange(4)[:, None].expand(4, 24) != 2
    assert o.audit(o.ppo(actor, None), rollout).ok


def test_non_finite_weights_and_an_overflowing_term(golf):
    actor, rollout = golf
    rollout["next", "reward"] *= 1e30
    assert '"loss_critic" is inf' in checks(actor, rollout)["non_finite"]
    next(actor.parameters()).data[0] = math.nan
    assert "parameters are not finite" in checks(actor, rollout)["non_finite"]


def test_nothing_valid_and_fractional_masks(golf):
    actor, rollout = golf
    assert list(checks(actor, rollout.copy().set(("next", "mask_sample"), torch.ones(4, 24)))) == [
        "nothing_valid"
    ]
    assert list(checks(actor, rollout.set(("collector", "mask"), torch.full((4, 24), 0.5)))) == [
        "mask_values"
    ]


def test_a_done_without_terminated():
    actor = pole()
    rollout = collect(actor, steps=40)
    assert not checks(actor, rollout)
    rollout["next", "terminated"].zero_()
    assert list(checks(actor, rollout)) == ["done_without_terminated"]
    report = o.audit(o.ppo(actor, None), rollout.exclude(("next", "terminated")))
    assert [finding.check for finding in report.findings] == ["done_without_terminated"]


def test_advantages_computed_after_the_shuffle(golf):
    actor, rollout = golf
    advantage = torchrls_gae(rollout)
    buffer = ReplayBuffer(storage=LazyTensorStorage(96), sampler=SamplerWithoutReplacement(), batch_size=96)
    buffer.extend(advantage(rollout).reshape(-1))
    assert o.audit(o.ppo(actor, None), buffer.sample()).ok
    assert [
        finding.check for finding in o.audit(o.ppo(actor, None), advantage(buffer.sample())).findings
    ] == ["time_order"]


def test_parameters_without_a_gradient(golf):
    actor, rollout = golf
    actor.register_parameter("forgotten", nn.Parameter(torch.ones(2)))
    assert "actor_network.forgotten" in checks(actor, rollout)["no_gradient"]
    assert "frozen" in checks(actor.requires_grad_(False), rollout)["no_gradient"]


def test_agents_summed_into_one_ratio():
    setup = build("agents", drift=0)
    (finding,) = o.audit(o.ppo(setup.actor, None), setup.batch.set("advantage", torch.ones(7))).findings
    assert finding.check == "summed_agents"


def test_a_batch_that_the_loss_refuses_is_a_finding_that_reads_well_in_a_notebook():
    setup = build("categorical", drift=0)
    report = o.audit(o.ppo(setup.actor, None, layout=o.Steps(advantage="<b>")), setup.batch)
    assert not report
    assert "<li><b>call</b>: The loss cannot run on this batch. &quot;&lt;b&gt;&quot;" in report._repr_html_()


def test_an_audit_leaves_no_trace():
    actor = pole(nn.BatchNorm1d(16), nn.Dropout(0.5))
    batch = collect(actor).reshape(-1).set("advantage", torch.randn(96))
    loss = o.ppo(actor, None)
    actor.eval()
    loss(batch)["total"].backward()
    rescored = o.Rescore(actor)(batch.clone())
    actor[0].train()

    def state():
        modes = [module.training for module in loss.modules()]
        return [
            loss.state_dict(),
            [w.grad for w in loss.parameters()],
            modes,
            torch.get_rng_state(),
            batch.to_dict(),
        ]

    import copy

    for planted in (batch, rescored):
        before = copy.deepcopy(state())
        assert not o.audit(loss, planted).ok
        same(state(), before, 0)


@pytest.mark.parametrize("how", ["shuffled", "time first"])
def test_the_order_of_steps_is_told_from_observations_when_there_are_no_ids(golf, how):
    actor, rollout = golf
    rollout = rollout.exclude("collector").reshape(4, 24)
    advantage, loss = torchrls_gae(rollout), o.ppo(actor, None)
    advantage(rollout).names = None
    mixed = rollout.reshape(-1)[torch.randperm(96)] if how == "shuffled" else rollout.transpose(0, 1)
    assert o.audit(loss, mixed).ok
    assert [finding.check for finding in o.audit(loss, advantage(mixed)).findings] == ["time_order"]


def slices(steps):
    """A rollout of 32 rows, its loss, and a GAE."""
    env = Golf(32)
    env.set_seed(0)
    actor = make_actor(env)
    collector = Collector(env, actor, frames_per_batch=32 * steps, auto_register_policy_transforms=False)
    rollout = next(iter(collector))
    return rollout, o.ppo(actor, None), o.GAE(critic_for(rollout), gamma=0.9, lmbda=0.8)


@pytest.mark.parametrize("steps", [1, 2, 3, 24])
def test_flat_slices_are_sound_where_the_sum_stopped_at_their_ends(steps):
    if steps == 1:
        drop_ins()  # from an older collector, these look like shuffled steps and are refused
    rollout, loss, advantage = slices(steps)
    right = advantage(rollout.clone()).reshape(-1)
    flat = advantage(rollout.reshape(-1))
    same(flat["advantage"], right["advantage"], 1e-5)
    for batch in (right, right.exclude("collector"), flat, flat.exclude("advantage")):
        assert "time_order" not in [finding.check for finding in o.audit(loss, batch).findings]


def test_rewards_that_the_loss_never_reads_may_have_any_shape():
    rollout, loss, advantage = slices(3)
    advantage(rollout)["next", "reward"] = torch.randn(32, 3, 2)
    assert o.audit(loss, rollout).ok


def test_a_small_sample_of_many_trajectories_counts_as_shuffled():
    rollout, loss, advantage = slices(24)
    flat = advantage(rollout).reshape(-1)
    ids = flat["collector", "traj_ids"]
    firsts = (ids != ids.roll(1)).nonzero()[:30, 0]
    sample = flat[torch.cat([firsts, firsts[9:10] + 1])]  # only one trajectory comes twice
    assert o.audit(loss, sample).ok
    assert [finding.check for finding in o.audit(loss, torchrls_gae(sample)(sample)).findings] == [
        "time_order"
    ]


@pytest.mark.parametrize("steps", [3, 24])
@pytest.mark.parametrize("ids", ["lost", "at the root", "ignored"])
def test_a_sum_that_runs_on_into_the_next_slice_is_found(steps, ids):
    rollout, loss, _ = slices(steps)
    advantage = torchrls_gae(rollout)
    right = advantage(rollout.clone())["advantage"].reshape(-1, 1)
    flat = advantage(rollout.reshape(-1).exclude("collector"))
    assert (flat["advantage"] - right).abs().max() > 0.1
    if ids != "lost":
        key = "traj_ids" if ids == "at the root" else ("collector", "traj_ids")
        flat[key] = rollout["collector", "traj_ids"].reshape(-1)
    (finding,) = o.audit(loss, flat).findings
    assert finding.check == "time_order" and "objectives.GAE" in finding.message


def test_a_drop_in_loss_can_be_audited_and_an_unread_mask_gets_a_note():
    setup = build("composite", drift=0)
    loss = ClipPPOLoss(setup.actor, setup.critic)
    assert o.audit(loss, setup.batch).ok
    assert (
        o.audit(o.ppo(setup.actor, None), setup.batch.set("mask", torch.ones(11))).notes[0].check
        == "mask_values"
    )
    setup.batch["move_log_prob"] += 0.1
    assert [finding.check for finding in o.audit(loss, setup.batch).findings] == ["ratio"]
