"""The private names of TorchRL's losses that `compat/torchrl` relies on, and a subclass may override."""

import inspect

import pytest
import torch
from torchrl import objectives as theirs
from torchrl.modules import RunningValueNorm

from objectives import compat as ours
from tests.actors import build
from tests.compat.torchrl.sides import MULTI, SINGLE, UNDER_AGENTS, agree, with_next

pytestmark = pytest.mark.filterwarnings("ignore")

SIGNATURES = {
    "_clear_weakrefs": "self tds",
    "_critic_loss_inputs": "self target_return state_value old_state_value",
    "_erase_cache": "self",
    "_expand_loss_mask": "mask loss",
    "_get_cur_log_prob": "self tensordict params",
    "_get_entropy": "self dist adv_shape",
    "_log_weight": "self tensordict adv_shape",
    "_loss_mask_keys": "self",
    "_maybe_normalize_advantage": "self advantage tensordict update_norm",
    "_reduce_loss": "self loss tensordict mask reduction weights",
    "_scale_advantage": "self advantage tensordict update",
    "_set_in_keys": "self",
    "_standardize_advantage": "self advantage tensordict",
    "_weighted_loss_entropy": "self entropy",
    "loss_critic": "self tensordict",
}


@pytest.mark.parametrize("method", SIGNATURES)
def test_a_method_has_the_signature_that_we_know(method):
    for library in (ours, theirs):
        assert (
            " ".join(inspect.signature(getattr(library.ClipPPOLoss, method)).parameters) == SIGNATURES[method]
        )


def test_the_private_attributes_mean_what_we_take_them_to():
    setup = build("categorical")
    loss = theirs.ClipPPOLoss(setup.actor, setup.critic, entropy_coeff={"a": 1}, clip_epsilon=(0.5, 1.0))
    assert (loss._entropy_coeff_map, loss._has_critic, loss._value_estimator) == ({"a": 1}, True, None)
    assert [bound.exp() for bound in loss._clip_bounds] == pytest.approx([0.5, 2])
    assert "_cache" in vars(loss)


@pytest.mark.parametrize("options", [{"normalize_advantage": True}, {"advantage_norm": RunningValueNorm()}])
@pytest.mark.parametrize("name", [*SINGLE, "MAPPOLoss", "A2CLoss"])
def test_every_method_that_a_call_reaches_in_torchrl_is_reached_here(name, options):
    setup, reached = with_next("agents" if name in MULTI else "categorical"), {ours: set(), theirs: set()}
    batch = setup.batch.exclude("advantage", ("agents", "advantage"))
    batch["collector", "mask"] = torch.ones(batch.shape, dtype=torch.bool)
    for library, names in reached.items():

        class Watched(getattr(library, name)):
            def __getattribute__(self, key, names=names):
                names.add(key)
                return super().__getattribute__(key)

        given = {"normalize_advantage": False, **options}
        if name == "A2CLoss":
            del given["normalize_advantage"]
        loss = Watched(setup.actor, setup.critic, **given)
        loss.set_keys(**UNDER_AGENTS if name in MULTI else {})
        names.clear()
        loss(batch)
    methods = {key for key in reached[theirs] if callable(getattr(getattr(theirs, name), key, None))}
    assert methods - reached[ours] == set()


def first_doubled(out):
    return (2 * out[0], *out[1:])


@pytest.mark.parametrize("kind", ["tanh_normal", "composite"])
@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("loss_critic", first_doubled),
        ("_log_weight", first_doubled),
        ("_get_cur_log_prob", lambda out: (out[0] + 0.1, *out[1:])),
        ("_critic_loss_inputs", first_doubled),
        ("_get_entropy", lambda out: 2 * out),
        ("_weighted_loss_entropy", lambda out: 2 * out),
        ("_standardize_advantage", lambda out: out.clamp(-1, 1)),
        ("_reduce_loss", lambda out: 2 * out),
    ],
)
def test_a_subclasss_override_has_the_effect_that_it_has_in_torchrl(method, change, kind):
    setup = build("nested" if kind == "composite" else kind)

    def make(library):
        def override(self, *args, **kwargs):
            return change(getattr(library.ClipPPOLoss, method)(self, *args, **kwargs))

        mine = type("Mine", (library.ClipPPOLoss,), {method: override})
        return mine(setup.actor, setup.critic, normalize_advantage=True)

    agree(make, setup.batch.reshape(-1))


@pytest.mark.parametrize("name", SINGLE)
def test_torchrls_own_forward_runs_on_our_methods(name):
    """As in a subclass whose author began with a copy of it."""
    setup = build("tanh_normal")

    def make(library):
        mine = type("Mine", (getattr(library, name),), {"forward": getattr(theirs, name).forward})
        return mine(setup.actor, setup.critic, clip_value=0.1)

    agree(make, setup.batch)
