"""`A2CLoss` against TorchRL's, and against an `Objective` where TorchRL's is wrong or fails."""

import copy
import inspect

import pytest
import torch
from tensordict.nn import set_composite_lp_aggregate
from torchrl import objectives as theirs
from torchrl.modules import RunningValueNorm
from torchrl.objectives import ValueEstimators

import objectives as o
from objectives import compat as ours
from tests.actors import KINDS, build
from tests.compat.torchrl.sides import agree, result, with_next
from tests.compat.torchrl.test_networks import with_trunk
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")

OPTIONS = [
    {"entropy_bonus": False, "critic_coeff": None},
    {"entropy_coeff": 0.0, "critic_coeff": 0.0},
    {"samples_mc_entropy": 3, "entropy_coeff": 0.3, "reduction": "none"},
    {"critic_coeff": 0.3, "loss_critic_type": "l2", "clip_value": 0.05},
    {"advantage_norm": RunningValueNorm(), "separate_losses": True},
    {"functional": False, "reduction": "sum"},
]


@pytest.mark.parametrize("estimator", [None, ValueEstimators.GAE, ValueEstimators.VTrace])
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_an_option_gives_torchrls_losses_gradients_random_numbers_and_state(options, estimator):
    setup = with_next("categorical" if estimator is ValueEstimators.VTrace else "tanh_normal")

    def make(library):
        loss = library.A2CLoss(setup.actor, setup.critic, **copy.deepcopy(options)).double()
        if estimator is ValueEstimators.GAE or (estimator and loss.functional):
            loss.make_value_estimator(estimator, gamma=0.5)
        return loss

    agree(make, setup.batch.exclude("action_log_prob" if estimator is None else "advantage"))


def test_every_argument_of_torchrl_is_tried_and_no_other_is_taken():
    elsewhere = {"self", "kwargs", "actor_network", "critic_network", "actor", "critic"}
    refused = {"gamma", "advantage_key", "value_target_key"}  # by TorchRL itself
    arguments = set(inspect.signature(theirs.A2CLoss.__init__).parameters)
    assert arguments - elsewhere - refused == {key for options in OPTIONS for key in options}
    setup = build("categorical")
    with pytest.raises(TypeError, match="normalize_advantage"):
        ours.A2CLoss(setup.actor, setup.critic, normalize_advantage=True)


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize("critic", ["get_value_head", "get_value_operator"])
def test_a_shared_trunk_gets_torchrls_gradient(critic, separate):
    both, batch = with_trunk()
    networks = both.get_policy_operator(), getattr(both, critic)()
    agree(lambda library: library.A2CLoss(*networks, separate_losses=separate), batch, tolerance=1e-5)


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"head_masks", "agents_masked"}))
def test_every_actor_gives_the_policy_loss_of_reinforce(kind):
    setup = build(kind)
    with set_composite_lp_aggregate(kind.endswith("aggregated")):
        found = ours.A2CLoss(setup.actor, setup.critic)(setup.batch)
    terms = [o.PolicyTerm(o.Reinforce()), o.EntropyTerm(1.0)]
    expected = o.Objective(setup.actor, terms=terms, layout=setup.layout)(setup.batch)
    same(found["loss_objective"], expected["loss_objective"], 1e-6)
    if kind in ("composite", "autoregressive", "unsummed_normal", "agents_composite"):  # no draws are needed
        same(found["entropy"], expected["entropy"], 1e-6)


def test_an_entropy_bonus_that_starts_at_zero_can_be_raised():
    setup = build("categorical")
    loss = ours.A2CLoss(setup.actor, setup.critic, entropy_coeff=0.0)
    loss.entropy_coeff = 0.5
    expected = theirs.A2CLoss(setup.actor, setup.critic, entropy_coeff=0.5)
    same(result(loss, setup.batch), result(expected, setup.batch), 1e-6)


def test_audit_takes_it_and_dropout_is_no_fault_without_a_ratio():
    setup = build("categorical", drift=0)
    loss = ours.A2CLoss(setup.actor, setup.critic)
    assert o.audit(loss, setup.batch).ok
    assert not o.audit(loss, setup.batch.exclude("value_target")).ok
    layer = setup.actor.module[0]
    layer.module = torch.nn.Sequential(layer.module, torch.nn.Dropout(0.5))
    assert loss(setup.batch)["loss_objective"].isfinite()
