"""A setting takes effect, or it is refused."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives.value import GAE as TorchRLGAE

import objectives as o
from tests.actors import build, build_tokens
from tests.tools import close
from tests.versions import ClipPPOLoss

CRITIC = TensorDictModule(torch.nn.Identity(), ["guess"], ["state_value"])
# For each part: a setting, a value in its range, and one outside.
PARTS = [
    (lambda: o.GAE(None, gamma=0.9, lmbda=0.8), "gamma", 0.5, 99),
    (lambda: o.GAE(None, gamma=0.9, lmbda=0.8), "layout", o.Agents(), o.Tokens()),
    (lambda: o.VTrace(None, None, gamma=0.9), "max_rho", None, 0),
    (lambda: o.TokenGAE(None, gamma=1.0, lmbda=0.9), "lmbda", 0.5, 2),
    (lambda: o.ReinforcePlusPlus(), "kl", o.KL(0.1), 0.1),
    (lambda: o.GroupAdvantage(), "eps", 0.1, -1),
    (lambda: o.GDPO([1.0]), "weights", [2.0], [float("nan")]),
    (lambda: o.OverlongPenalty(8, 4), "buffer", 2, 9),
    (lambda: o.TeacherAdvantage(), "clamp", 1.0, -1),
    (lambda: o.TDError(None), "key", "priority", 3),
    (lambda: o.Clip(), "eps", (0.1, 0.3), (0.8, 1.2)),
    (lambda: o.CISPO(0.2), "eps", None, -0.1),
    (lambda: o.GMPO(0.4), "log_eps", 0.1, -1),
    (lambda: o.SAPO(), "tau_pos", 2.0, 0),
    (lambda: o.DPPO(), "max_weight", 2.0, 0),
    (lambda: o.VESPO(), "lambda_pos", 1.0, 0),
    (lambda: o.KL(0.1), "output_clamp", None, -1),
    (lambda: o.ValueNorm(), "beta", 0.9, 2),
    (lambda: o.PolicyTerm(o.Clip()), "surrogate", o.Reinforce(), o.Clip),
    (lambda: o.ValueTerm(CRITIC), "coef", 2.0, -1),
    (lambda: o.EntropyTerm(0.1), "coef", 0.0, "0.1"),
    (lambda: o.KLTerm(o.KL(0.1)), "kl", o.KL(0.2), 0.2),
    (lambda: o.NLLTerm(), "coef", 0.5, -1),
    (lambda: o.DistillTerm(), "beta", 0.1, 1),
    (lambda: o.Correction(max_weight=2.0), "min_weight", 0.5, 3.0),
    (lambda: o.OffPolicyMask(0.5), "threshold", 0.1, -1),
    (lambda: o.Drop("a"), "key", "b", None),
    (lambda: o.LogProbError(2.0), "threshold", None, 0.5),
]


@pytest.mark.parametrize(("make", "name", "good", "bad"), PARTS)
def test_a_built_in_part_refuses_an_unknown_name_and_a_value_out_of_range(make, name, good, bad):
    part = make()
    setattr(part, name, good)
    with pytest.raises(ValueError):
        setattr(part, name, bad)
    assert getattr(part, name) == good
    with pytest.raises(AttributeError, match=f"no setting '{name}x'.*Did you mean {name}"):
        setattr(part, f"{name}x", good)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [("kl", o.KL(0.1), "KLTerm"), ("normalize_advantage", True, "Whiten"), ("reducton", "mean", "reduction")],
)
def test_a_loss_refuses_a_name_that_nothing_reads(name, value, advice):
    with pytest.raises(AttributeError, match=advice):
        setattr(o.ppo(None, None), name, value)


def test_so_do_gae_and_the_drop_in_losses():
    with pytest.raises(AttributeError, match="no setting 'average_gae'"):
        o.GAE(None, gamma=0.9, lmbda=0.8).average_gae = True
    with pytest.raises(AttributeError, match="no setting 'clip_eps'"):
        ClipPPOLoss(build("categorical").actor, None).clip_eps = 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda own: own(o.GAE)(None, gamma=0.9, lmbda=0.8),
        lambda own: own(o.Objective)(None, terms=[o.NLLTerm()]),
    ],
)
def test_a_users_subclass_may_have_any_attribute(make):
    part = make(lambda base: type("Own", (base,), {"__module__": __name__}))
    part.kl = part.average_gae = 3
    assert part.kl == part.average_gae == 3


@pytest.mark.parametrize("clip", [(0.8, 1.2), [0.8, 1.28], (0.5, 2), (torch.tensor(0.9), torch.tensor(1.1))])
def test_the_ratios_bounds_are_refused_as_a_clip_range(clip):
    actor = build("categorical").actor
    for make in (o.grpo, o.cispo, lambda actor, clip: ClipPPOLoss(actor, None, clip_epsilon=clip)):
        with pytest.raises(ValueError, match="distances from 1"):
            make(actor, clip=clip)


def test_a_named_mask_adds_to_the_usual_ones():
    ones = torch.ones(4, 2)
    team = TensorDict(
        log_prob=ones, old_log_prob=ones, advantage=ones, mask=ones.cumsum(1) < 2, batch_size=[4, 2]
    )
    steps = torch.arange(4)
    batch = TensorDict(
        agents=team, fresh=steps != 0, collector={"mask": steps != 1}, mask=steps != 2, batch_size=[4]
    )
    for mask, count in (("fresh", 1), (["fresh"], 1), (None, 8)):
        assert o.mappo(None, None, layout=o.Agents(mask=mask)).count(batch).decisions == count
    loss = o.ppo(None, None, layout=o.Steps(mask="fresh"))
    assert loss.count(batch.select(*loss.in_keys, strict=False)).decisions == 1


def steady():
    """A reward of 1 for ever, whose value is 10 at γ = 0.9, and a critic that gives it in standard units."""
    norm, never = o.ValueNorm(), torch.zeros(6, 1, dtype=torch.bool)
    norm.update(torch.tensor([2.0, 4.0]))
    guess = norm.normalize(torch.full((6, 1), 10.0)).float()
    after = {"guess": guess, "reward": torch.ones(6, 1), "done": never, "terminated": never}
    return norm, TensorDict(guess=guess, next=after, batch_size=[6])


def test_a_value_norm_on_one_side_only_is_refused():
    norm, batch = steady()
    plain, normed = (o.Objective(None, terms=[o.ValueTerm(CRITIC, value_norm=each)]) for each in (None, norm))
    gae = o.GAE(CRITIC, gamma=0.9, lmbda=0.8, value_norm=norm)
    close(normed(gae(batch).select(*normed.in_keys, strict=False))["total"], 0)
    for reader in (plain, o.TDError(CRITIC)):
        with pytest.raises(ValueError, match=r"The advantage module has a ValueNorm and .* has none"):
            reader(batch)
    for other in (
        o.GAE(CRITIC, gamma=0.9, lmbda=0.8),
        TorchRLGAE(gamma=0.9, lmbda=0.8, value_network=CRITIC),
    ):
        with pytest.raises(ValueError, match="ValueTerm has a ValueNorm and the advantage module has none"):
            normed(other(batch).select(*normed.in_keys, strict=False))
    returns = TensorDict(guess=batch["guess"], value_target=torch.full((6, 1), 10.0), batch_size=[6])
    close(normed(returns)["total"], 0)


def test_so_is_one_that_token_gae_lacks():
    setup = build_tokens()
    loss = o.Objective(None, terms=[o.ValueTerm(setup.critic, value_norm=o.ValueNorm())], layout=o.Tokens())
    with pytest.raises(ValueError, match="different units"):
        loss(o.TokenGAE(setup.critic, gamma=1.0, lmbda=0.9)(setup.batch))


def answers():
    return TensorDict(
        token_mask=torch.ones(4, 3), group_id=[0] * 4, next={"reward": [1.0, 1, 0, 0]}, batch_size=[4]
    )


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize(
    "module",
    [o.GroupAdvantage(), torch.nn.Sequential(o.FlagUniformGroups()), o.ReinforcePlusPlus(baseline="mean")],
)
def test_a_group_baseline_on_a_buffers_samples_is_refused(kind, module):
    buffer = kind(storage=LazyTensorStorage(4), transform=module)
    buffer.extend(answers())
    with pytest.raises(ValueError, match=r"append_transform\(module, invert=True\)"):
        buffer.sample(2)


def test_a_group_baseline_may_run_when_a_buffer_is_written():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4)).append_transform(
        o.GroupAdvantage(), invert=True
    )
    buffer.extend(answers())
    sample = buffer.sample(2)
    close(sample["advantage"], (sample["next", "reward"] - 0.5) * 3**0.5)


def test_audit_does_not_ask_a_critic_for_groups():
    setup = build_tokens(drift=0)
    batch = setup.batch.exclude("generation_log_prob").set("group_id", torch.arange(9))
    loss = o.ppo(setup.actor, setup.critic, layout=o.Tokens())
    report = o.audit(loss, o.TokenGAE(setup.critic, gamma=1.0, lmbda=0.9)(batch))
    assert report.ok and not report.notes, report
