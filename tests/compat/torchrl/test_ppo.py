"""A script written for TorchRL, with only the import changed."""

import copy

import pytest
import torch
from torchrl import objectives as theirs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import GymEnv
from torchrl.modules import (
    MLP,
    NormalParamExtractor,
    ProbabilisticActor,
    SafeModule,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives.value import GAE

from objectives import compat as ours
from tests.actors import build
from tests.compat.torchrl.sides import total
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")


def script(library, name, with_gae, **options):
    """PPO on Pendulum. Returns the losses and gradients of every step."""
    torch.manual_seed(0)
    env = GymEnv("Pendulum-v1")
    env.set_seed(0)
    network = torch.nn.Sequential(MLP(3, 2, num_cells=[8]), NormalParamExtractor())
    actor = ProbabilisticActor(
        SafeModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(3, 1, num_cells=[8]), ["observation"])
    loss = getattr(library, name)(actor, critic, **options)
    optimizer = torch.optim.SGD(loss.parameters(), 0.03)
    buffer = ReplayBuffer(storage=LazyTensorStorage(40), sampler=SamplerWithoutReplacement(), batch_size=16)
    steps = []
    for rollout in Collector(env, actor, frames_per_batch=40, total_frames=120):
        if with_gae:
            buffer.extend(GAE(gamma=0.9, lmbda=0.8, value_network=critic)(rollout))
        for batch in [*buffer, *buffer] if with_gae else [rollout, rollout]:
            out = loss(batch)
            optimizer.zero_grad()
            total(out).backward()
            steps.append(
                (
                    {key: value.mean() for key, value in out.items()},
                    [w.grad.clone() for w in loss.parameters()],
                )
            )
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimizer.step()
        if hasattr(loss, "clip_epsilon"):
            loss.clip_epsilon.mul_(0.5)
        loss.entropy_coeff = 0.005
    return steps, loss.state_dict()


@pytest.mark.parametrize(
    ("name", "with_gae", "options"),
    [
        ("ClipPPOLoss", True, {}),
        (
            "ClipPPOLoss",
            True,
            {"normalize_advantage": True, "clip_value": True, "samples_mc_entropy": 3, "functional": False},
        ),
        ("ClipPPOLoss", False, {"clip_epsilon": (0.01, 0.02), "loss_critic_type": "l1", "critic_coeff": 0.3}),
        (
            "KLPENPPOLoss",
            True,
            {"dtarg": 0.003, "normalize_advantage": True, "log_explained_variance": False},
        ),
    ],
)
def test_a_script_gives_the_same_losses_and_gradients_step_for_step(name, with_gae, options):
    (found, state), (expected, their_state) = (
        script(library, name, with_gae, **options) for library in (ours, theirs)
    )
    assert len(found) == (18 if with_gae else 6)
    same(found, expected, 1e-4)
    assert list(state) == list(their_state)
    if name == "KLPENPPOLoss":
        assert state["beta"] == their_state["beta"] != 1


@pytest.mark.parametrize("kind", ["composite", "nested", "agents"])
@pytest.mark.parametrize("name", ["ClipPPOLoss", "KLPENPPOLoss"])
def test_composite_and_multi_agent_losses_equal_torchrls(kind, name):
    setup, results = build(kind), []
    options = {"entropy_coeff": {"tool_entropy": 0.5, "move_entropy": 0.25}} if kind == "composite" else {}
    if kind == "nested":  # TorchRL cannot stack its entropies with an unsummed Normal
        setup.batch = setup.batch.reshape(-1)
    if kind == "composite":
        setup.actor[1].distribution_kwargs["distribution_map"]["move"] = TanhNormal
        setup.batch["move"], setup.batch["move_log_prob"] = (
            setup.batch["move"].tanh(),
            setup.batch["move_log_prob"].sum(-1),
        )
    for library in (ours, theirs):
        loss = getattr(library, name)(setup.actor, setup.critic, **options).double()
        if kind == "agents":
            loss.set_keys(
                value=("agents", "state_value"),
                advantage=("agents", "advantage"),
                value_target=("agents", "value_target"),
            )
        torch.manual_seed(1)
        out = loss(setup.batch)
        means = {
            key: value.mean()
            for key, value in out.items(True, True)
            if kind != "agents" or key not in ("ESS", "explained_variance")
        }
        results.append((means, torch.autograd.grad(total(out), list(loss.parameters()))))
    same(*results, 1e-6)


@pytest.mark.parametrize("kind", ["autoregressive", "aggregated"])
def test_actors_that_torchrls_loss_gets_wrong_have_a_first_ratio_of_one(kind):
    from tensordict.nn import set_composite_lp_aggregate

    setup = build(kind, drift=0)
    with set_composite_lp_aggregate(kind == "aggregated"):
        out = ours.ClipPPOLoss(setup.actor, setup.critic)(setup.batch)
    assert out["max_ratio"] == pytest.approx(1)
    assert out["clip_fraction"] == 0


def test_padding_reaches_neither_the_normalisation_nor_the_metrics():
    setup = build("independent_normal")
    loss, padded = ours.ClipPPOLoss(setup.actor, setup.critic, normalize_advantage=True), setup.batch.clone()
    padded["collector", "mask"] = torch.arange(11) < 8
    padded["advantage"][8:], padded["action_log_prob"][8:] = 1e3, torch.nan
    same(loss(padded), loss(setup.batch[:8]), 1e-7)


def test_a_copy_and_a_cast_follow_their_own_buffers():
    setup = build("categorical", drift=0.3)
    loss = ours.ClipPPOLoss(setup.actor, setup.critic)
    before = loss(setup.batch)["clip_fraction"]
    twin = copy.deepcopy(loss).double()
    twin.clip_epsilon.fill_(1e-6)
    assert loss(setup.batch)["clip_fraction"] == before < twin(setup.batch)["clip_fraction"] == 1


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("clip_eps", 0.1, TypeError),
        ("dtarg", 0.1, TypeError),
        ("value_norm", None, TypeError),
        ("entropy_coef", 0.1, TypeError),
        ("reduction", "average", ValueError),
    ],
)
def test_a_misspelt_option_is_refused_by_name(option, value, error):
    setup = build("categorical")
    with pytest.raises(error, match=option):
        ours.ClipPPOLoss(setup.actor, setup.critic, **{option: value})
