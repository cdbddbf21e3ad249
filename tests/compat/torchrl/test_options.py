"""Both sides, over every argument of TorchRL's constructors and every setting that can be assigned."""

import copy
import inspect

import pytest
import torch
from torchrl import objectives as theirs
from torchrl.modules import PopArtValueNorm, RunningValueNorm, TanhNormal
from torchrl.objectives import ValueEstimators

from objectives import compat as ours
from tests.actors import build, normal, single
from tests.compat.torchrl.sides import MULTI, SINGLE, UNDER_AGENTS, agree, result, total, with_next
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")

SHARED = [
    {},
    {"entropy_bonus": False, "log_explained_variance": False},
    {"samples_mc_entropy": 3, "entropy_coeff": 0.3, "device": "cpu"},
    {"critic_coeff": 0.3, "loss_critic_type": "l2", "clip_value": 0.05},
    {"critic_coeff": 0.0},
    {"normalize_advantage": True, "normalize_advantage_exclude_dims": ()},
    {"normalize_advantage": False, "advantage_norm": RunningValueNorm()},
    {"separate_losses": True, "loss_critic_type": "l1"},
    {"functional": False, "reduction": "sum"},
    {"reduction": "none"},
    {"delay_actor": True},
    {"max_importance_ratio": 1.05},
    {"delay_actor": True, "max_importance_ratio": 1.05},
]
CLIPS = [{"clip_epsilon": 0.05, "clip_value": True}, {"clip_epsilon": (0.02, 0.1)}]
NORMS = [{"value_norm": PopArtValueNorm(beta=0.9), "clip_value": 0.1}, {"value_norm": RunningValueNorm()}]
OWN = {
    "PPOLoss": [],
    "ClipPPOLoss": CLIPS,
    "KLPENPPOLoss": [{"beta": 0.3, "dtarg": 1e-4, "increment": 1.5}, {"dtarg": 9.0, "decrement": 0.25}],
    "MAPPOLoss": CLIPS + NORMS,
    "IPPOLoss": CLIPS + NORMS,
}
REFUSED = {"gamma": 0.9, "advantage_key": "a", "value_target_key": "a", "value_key": "a"}
ELSEWHERE = {"actor_network", "critic_network", "actor", "critic", "samples_mc_kl"}


def maker(name, setup, **options):
    def make(library):
        loss = getattr(library, name)(setup.actor, setup.critic, **copy.deepcopy(options)).double()
        if name in MULTI:
            loss.set_keys(**UNDER_AGENTS)
        if loss.delay_actor:
            loss.target_actor_network_params.data.apply_(lambda weight: weight * 0.9)
        return loss

    return make


def per_agent(name):
    """The metrics that TorchRL takes for each agent apart."""
    return ("ESS", "explained_variance") if name in MULTI else ()


@pytest.mark.parametrize("name", OWN)
def test_every_argument_of_torchrl_is_tried(name):
    parents = [kind for kind in getattr(theirs, name).__mro__ if issubclass(kind, theirs.PPOLoss)]
    arguments = {key for kind in parents for key in inspect.signature(kind.__init__).parameters}
    tried = {key for options in SHARED + OWN[name] for key in options}
    assert arguments - tried - set(REFUSED) - ELSEWHERE == {"self", "kwargs"}


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, options) for name in OWN for options in SHARED[: 1 if name == "IPPOLoss" else None] + OWN[name]],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_an_option_gives_torchrls_losses_gradients_random_numbers_and_state(name, options):
    setup = with_next("agents" if name in MULTI else "tanh_normal")
    if "advantage_norm" in options:  # it learns only from the targets that the loss computes
        setup.batch = setup.batch.exclude("advantage", ("agents", "advantage"))
    agree(maker(name, setup, **options), setup.batch, but=per_agent(name))


@pytest.mark.parametrize("option", REFUSED)
def test_what_torchrl_no_longer_takes_is_refused(option):
    setup = build("categorical")
    with pytest.raises((TypeError, RuntimeError), match=r"gamma|set_keys"):
        ours.PPOLoss(setup.actor, setup.critic, **{option: REFUSED[option]})


def test_the_networks_may_be_given_by_their_short_names():
    setup = build("nested")
    setup.batch = setup.batch.reshape(-1)
    options = {"actor": setup.actor, "critic": setup.critic, "samples_mc_kl": 3}
    agree(lambda library: library.KLPENPPOLoss(**options), setup.batch)


@pytest.mark.parametrize("name", [*SINGLE, *MULTI])
def test_a_loss_is_an_instance_of_what_torchrls_is(name):
    for parent in OWN:
        expected = issubclass(getattr(theirs, name), getattr(theirs, parent))
        assert issubclass(getattr(ours, name), getattr(ours, parent)) == expected
        assert issubclass(getattr(ours, name), getattr(theirs, parent)) == expected


@pytest.mark.parametrize(
    ("name", "estimator"),
    [("ClipPPOLoss", ValueEstimators.TD0), ("KLPENPPOLoss", ValueEstimators.VTrace), ("MAPPOLoss", None)],
)
def test_a_missing_advantage_comes_from_make_value_estimator(name, estimator):
    setup = with_next("agents" if name in MULTI else "categorical")
    if name == "KLPENPPOLoss":  # V-trace writes into nested parameters
        setup.actor = single(normal("observation", "params"), TanhNormal).double()
        setup.batch = setup.actor(setup.batch).detach()
        setup.batch["params", "loc"] = setup.batch["params", "loc"] + 0.2

    def make(library):
        loss = maker(name, setup)(library)
        loss.make_value_estimator(estimator, gamma=0.5)
        return loss

    agree(make, setup.batch.exclude("advantage", ("agents", "advantage")), but=per_agent(name))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("ClipPPOLoss", "entropy_coeff", 0.5),
        ("ClipPPOLoss", "clip_epsilon", 0.01),
        ("ClipPPOLoss", "critic_coeff", 0.25),
        ("ClipPPOLoss", "critic_coeff", 0.0),
        ("ClipPPOLoss", "entropy_bonus", False),
        ("ClipPPOLoss", "loss_critic_type", "l1"),
        ("ClipPPOLoss", "clip_value", 0.01),
        ("ClipPPOLoss", "normalize_advantage", True),
        ("ClipPPOLoss", "reduction", "sum"),
        ("KLPENPPOLoss", "beta", 7.0),
    ],
)
def test_an_assigned_setting_holds_from_the_next_call(name, setting, value):
    setup = build("independent_normal")

    def make(library):
        loss = maker(name, setup)(library)
        loss(setup.batch)
        setattr(loss, setting, value)
        return loss

    agree(make, setup.batch)


@pytest.mark.parametrize(
    ("kind", "setting", "before", "after"),
    [
        ("categorical", "critic_coeff", 0.0, 0.5),
        ("categorical", "max_importance_ratio", None, 1.01),
        ("composite", "entropy_coeff", {"tool_entropy": 0.5, "move_entropy": 0.1}, 0.25),
        ("composite", "entropy_coeff", 0.25, {"tool_entropy": 0.5, "move_entropy": 0.1}),
        ("shared_trunk", "separate_losses", False, True),
        ("shared_trunk", "separate_losses", True, False),
    ],
)
def test_so_does_one_that_torchrl_would_ignore(kind, setting, before, after):
    setup = build(kind)
    loss, expected = (ours.PPOLoss(setup.actor, setup.critic, **{setting: x}) for x in (before, after))
    loss(setup.batch)
    setattr(loss, setting, after)
    same(result(loss, setup.batch), result(expected, setup.batch), 1e-6)


def test_tensors_may_be_passed_by_keyword():
    setup = with_next("categorical")
    loss = ours.ClipPPOLoss(setup.actor, setup.critic)
    batch = setup.batch.select(*loss.in_keys)
    expected = loss(batch)
    found = loss(**batch.flatten_keys("_").to_dict())
    same(list(found), [expected[key] for key in loss.out_keys])


def test_a_call_compiles_as_one_graph():
    setup = build("independent_normal")
    loss = ours.ClipPPOLoss(setup.actor, setup.critic, normalize_advantage=True, entropy_bonus=False)
    batch = setup.batch.set(("collector", "mask"), torch.arange(11) < 8)
    same(torch.compile(loss, backend="eager", fullgraph=True)(batch), loss(batch))


def test_as_objective_has_the_losss_settings_and_an_epsilon_above_one_has_no_floor():
    setup = build("composite", drift=0.5)
    coefficients = {"tool_entropy": 0.5, "move_log_prob": 0.25}
    loss = ours.ClipPPOLoss(setup.actor, setup.critic, clip_epsilon=1.5, entropy_coeff=coefficients)
    same(total(loss(setup.batch)), loss.as_objective(setup.batch)(setup.batch)["total"], 1e-6)
