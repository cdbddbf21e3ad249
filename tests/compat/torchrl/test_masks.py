"""What is masked is absent."""

import pytest
import torch
from torchrl.modules import PopArtValueNorm, RunningValueNorm

import objectives as o
from objectives import compat as ours
from tests.actors import build
from tests.compat.torchrl.sides import UNDER_AGENTS, agree, result, with_next
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")


def spoilt(batch, mask, filler):
    def spoil(entry):
        entry = entry.clone()
        entry[~mask] = filler if entry.is_floating_point() else 0 if entry.dtype is torch.bool else -7
        return entry

    return batch.apply(spoil)


@pytest.mark.parametrize("filler", [0.0, torch.nan])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("ClipPPOLoss", kind) for kind in ("masked", "beta", "composite", "autoregressive", "shared_trunk")]
    + [("KLPENPPOLoss", kind) for kind in ("masked", "independent_normal")]
    + [("A2CLoss", kind) for kind in ("beta", "autoregressive")],
)
def test_padding_changes_no_loss_metric_or_gradient(name, kind, filler):
    setup, mask = build(kind), torch.arange(11) < 8
    padded = spoilt(setup.batch, mask, filler).set(("collector", "mask"), mask)
    options = {"clip_value": 0.05} | ({} if name == "A2CLoss" else {"normalize_advantage": True})
    found, expected = (
        result(getattr(ours, name)(setup.actor, setup.critic, **options), batch)
        for batch in (padded, setup.batch[:8])
    )
    same(found, expected, 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("key", [("collector", "mask"), "shifted_valid"])
def test_masked_losses_are_torchrls(key, reduction):
    setup = build("tanh_normal")
    options = {"reduction": reduction, "normalize_advantage": key == "shifted_valid"}
    metrics = [
        "clip_fraction",
        "ESS",
        "kl_approx",
        "entropy",
        "explained_variance",
        "max_ratio",
        "mean_ratio",
    ]
    batch = setup.batch.set(key, torch.arange(11) % 3 > 0)
    agree(lambda library: library.ClipPPOLoss(setup.actor, setup.critic, **options), batch, but=metrics)


@pytest.mark.parametrize("rows", [0, 11])
@pytest.mark.parametrize("name", ["ClipPPOLoss", "KLPENPPOLoss"])
def test_nothing_valid_gives_zeros(name, rows):
    setup = build("independent_normal")
    batch = setup.batch.set(("collector", "mask"), torch.zeros(11, dtype=torch.bool))[:rows]
    out, gradients, _ = result(
        getattr(ours, name)(setup.actor, setup.critic, normalize_advantage=True), batch
    )
    assert not any(x.any() for x in (*out.values(), *gradients))


@pytest.mark.parametrize("kind", ["agents", "agents_composite"])
def test_absent_agents_are_left_out(kind):
    setup, alive = build(kind), torch.rand(7, 3) < 0.6
    batch = setup.batch.set("agents", spoilt(setup.batch["agents"], alive, torch.nan).set("mask", alive))
    loss = ours.MAPPOLoss(setup.actor, setup.critic, critic_coeff=0.5, loss_critic_type="l2").double()
    expected = o.mappo(setup.actor, setup.critic)(o.Whiten(layout=o.Agents())(batch.clone()))
    keys = ("loss_objective", "loss_critic", "kl_approx", "ESS")
    assert expected["num_valid"] == alive.sum()
    same(loss(batch).select(*keys), expected.select(*keys), 1e-6)
    assert all(gradient.isfinite().all() for gradient in result(loss, batch)[1])
    assert loss.as_objective(batch).count(batch).decisions == alive.sum()
    loss.loss_mask_key = None
    assert loss.loss_critic(batch.set("value_target", batch["agents", "value_target"]))[0].isnan().any()


def test_an_action_mask_under_the_same_key_leaves_no_agent_out():
    setup = build("agents")
    loss = ours.MAPPOLoss(setup.actor, setup.critic)
    expected = result(loss, setup.batch)
    same(result(loss, setup.batch.set(("agents", "mask"), torch.rand(7, 3, 4) < 0.3)), expected)


@pytest.mark.parametrize("option", ["value_norm", "advantage_norm"])
def test_running_statistics_learn_only_from_what_counts(option):
    setup, alive, real = with_next("agents"), torch.rand(7, 3) < 0.6, torch.arange(7)[:, None] < 6
    batch = setup.batch.update({("agents", "mask"): alive, ("collector", "mask"): real})
    norm = RunningValueNorm().double()
    loss = ours.MAPPOLoss(setup.actor, setup.critic, normalize_advantage=False, **{option: norm})
    loss.set_keys(**UNDER_AGENTS)
    loss(batch.exclude(("agents", "advantage")))
    same(norm.mean[0], loss.value_estimator(batch)["agents", "value_target"][alive & real].mean())


def test_value_norm_scales_the_loss_of_what_counts_and_survives_a_batch_of_nothing():
    setup, real = build("agents"), torch.arange(7) < 5
    losses = [ours.MAPPOLoss(setup.actor, setup.critic, value_norm=PopArtValueNorm()).double() for _ in "ab"]
    losses[0](setup.batch.set(("collector", "mask"), torch.zeros_like(real)))
    found = losses[0](setup.batch.set(("collector", "mask"), real))
    same(found["loss_critic"], losses[1](setup.batch[:5].exclude("collector"))["loss_critic"])


def test_a_teams_advantage_gives_each_agent_a_ratio_of_its_own():
    setup = build("agents_composite")
    del setup.batch["agents", "advantage"]
    batch = setup.batch.set("advantage", torch.randn(7, 1).double())
    found = ours.ClipPPOLoss(setup.actor, setup.critic).double()(batch)
    same(found["loss_objective"], o.mappo(setup.actor, setup.critic)(batch)["loss_objective"], 1e-6)


def test_a_huge_log_ratio_is_clamped():
    setup = build("categorical", dtype=torch.float32)
    setup.batch["action_log_prob"] -= 100
    out, gradients, _ = result(ours.ClipPPOLoss(setup.actor, setup.critic), setup.batch)
    assert all(x.isfinite().all() for x in (*out.values(), *gradients))
