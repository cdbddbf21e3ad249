import copy
import dataclasses
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import objectives as o
from tests.actors import build, build_tokens
from tests.tools import batch_of, close, f64, grad, policy_loss, same


def everything(setup, **options):
    return o.ppo(
        setup.actor,
        setup.critic,
        value_clip=0.2,
        entropy_coef=0.1,
        kl=o.KL(0.2, estimator="exact"),
        layout=setup.layout,
        **options,
    )


def test_only_the_terms_start_with_loss_and_they_add_up_to_the_total():
    setup = build("composite")
    loss = everything(setup)
    out = loss(setup.batch)
    terms = ["loss_objective", "loss_critic", "loss_entropy", "loss_kl"]
    metrics = [
        "clip_fraction",
        "kl_approx",
        "ESS",
        "entropy",
        "explained_variance",
        "kl",
        "kl_coef",
        "num_valid",
    ]
    assert set(out.keys()) == set(loss.out_keys) == {"total", *terms, *metrics, "num_mask_sample_filtered"}
    same(out["total"], sum(out[key] for key in terms))
    assert (loss.actor_network, loss.critic_network) == (setup.actor, setup.critic)


def test_a_python_zero_leaves_a_term_out_and_a_tensor_does_not():
    setup, zero = build("categorical"), torch.zeros(())
    off = o.ppo(setup.actor, setup.critic, value_coef=0, entropy_coef=0.0)(
        setup.batch.exclude("value_target")
    )
    on = o.ppo(setup.actor, setup.critic, value_coef=zero, entropy_coef=zero)(setup.batch)
    assert set(on.keys()) - set(off.keys()) == {
        "loss_critic",
        "loss_entropy",
        "entropy",
        "explained_variance",
    }


@pytest.mark.parametrize(
    ("preset", "policy", "options"),
    [
        (o.grpo, o.PolicyTerm(o.Clip(0.2)), {}),
        (o.dapo, o.PolicyTerm(o.Clip((0.2, 0.28))), {}),
        (o.dr_grpo, o.PolicyTerm(o.Clip(0.2)), {"reduction": "sequence_sum", "length": 12}),
        (o.gspo, o.PolicyTerm(o.Clip((3e-4, 4e-4)), ratio="sequence"), {"reduction": "sequence_mean"}),
        (o.cispo, o.PolicyTerm(o.CISPO((None, 4.0))), {}),
    ],
)
def test_token_presets_have_their_published_settings(preset, policy, options):
    setup, kl = build_tokens(), o.KL(0.1)
    loss = preset(setup.actor, kl=kl, **{key: options[key] for key in options if key == "length"})
    assert loss.terms["objective"].surrogate == policy.surrogate
    expected = o.Objective(setup.actor, terms=[policy, o.KLTerm(kl)], layout=o.Tokens(), **options)(
        setup.batch
    )
    same(loss(setup.batch).exclude("num_mask_sample_filtered"), expected)


@pytest.mark.compiles
def test_a_scheduled_clip_and_a_new_mask_reach_the_compiled_loss_without_recompiling():
    torch.compiler.reset()
    clip, counter, kl = torch.tensor(0.2), CompileCounter(), o.KL(0.5, estimator="abs", adapt=o.Band(0.01))
    compiled = torch.compile(o.ppo(None, None, clip=clip, kl=kl), backend=counter, fullgraph=True)
    batch = batch_of(log_prob=f64([1.5, 1.0]).log(), advantage=[1.0, 3], collector={"mask": f64([1, 0]) > 0})
    close(compiled(batch)["loss_objective"], -1.2)
    clip.fill_(0.1)
    kl.update(1.0)
    close(compiled(batch)["total"], -1.1 + 0.75 * 0.405465)
    close(compiled(batch.set(("collector", "mask"), f64([0, 1]) > 0))["total"], -3)
    assert counter.frame_count == 1


def test_set_keys_takes_torchrls_names_and_changes_only_this_loss():
    setup, layout = build("independent_normal"), o.Steps()
    loss, other = (
        o.ppo(setup.actor, setup.critic, layout=layout),
        o.ppo(setup.actor, setup.critic, layout=layout),
    )
    expected, batch = loss(setup.batch), setup.batch.copy()
    for old, new in (("advantage", ("my", "gain")), ("action", "taken"), ("action_log_prob", "then")):
        batch.rename_key_(old, new)
    loss.set_keys(
        advantage=("my", "gain"), action="taken", sample_log_prob="then", reward="score", value="state_value"
    )
    same(loss(batch), expected)
    assert loss.tensor_keys.reward == ("next", "score")
    same(other(setup.batch), expected)
    loss.set_keys(advantage=None, action=None, sample_log_prob=None, reward=None)
    assert loss.layout == layout


def test_what_ppo_trainer_sets_does_not_override_the_actors_keys():
    for setup in (build("composite"), build_tokens()):
        loss = o.ppo(setup.actor, setup.critic, layout=setup.layout)
        expected = loss(setup.batch)
        loss.set_keys(reward="reward", done="done", terminated="terminated", action="action")
        same(loss(setup.batch), expected)


def test_a_joint_old_log_prob_can_be_named_for_a_composite_actor():
    setup = build("composite")
    joint = setup.batch.exclude("tool_log_prob", "move_log_prob")
    joint["joint"] = setup.batch["tool_log_prob"] + setup.batch["move_log_prob"].sum(-1)
    same(
        o.ppo(setup.actor, None, layout=o.Steps(old_log_prob="joint"))(joint),
        o.ppo(setup.actor, None)(setup.batch),
    )


@pytest.mark.parametrize(
    ("name", "key"), [("mask", ("collector", "mask")), ("weight", "priority_weight"), ("mask", "valid")]
)
def test_an_optional_entry_is_required_once_named_and_off_when_none(name, key):
    batch = batch_of(log_prob=[0.0, 0], advantage=[1.0, 3])
    named = policy_loss()
    named.set_keys(**{name: key})
    for loss in (named, policy_loss(layout=o.Steps(**{name: key}))):
        with pytest.raises(KeyError, match=key if isinstance(key, str) else key[-1]):
            loss(batch)
    close(policy_loss(layout=dataclasses.replace(o.Steps(), reward="r"))(batch)["total"], -2)
    close(policy_loss(layout=o.Steps(**{name: None}))(batch.set(key, f64([1, 0])))["total"], -2)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))], ids=["deepcopy", "pickle"]
)
@pytest.mark.parametrize("kind", ["composite", "shared_trunk", "autoregressive"])
def test_a_copy_uses_its_own_weights(duplicate, kind):
    setup = build(kind)
    loss = everything(setup)
    twin, expected = duplicate(loss), loss(setup.batch)
    gradients = grad(expected, *loss.parameters())
    with torch.no_grad():
        for weight in loss.parameters():
            weight.zero_()
    out = twin(setup.batch)
    same(out, expected)
    same(grad(out, *twin.parameters()), gradients)


def test_a_state_dict_does_not_depend_on_the_other_terms_and_casts_work():
    setup = build("categorical")
    loss = everything(setup)
    assert list(loss.state_dict()) == [
        "actor_network.module.0.module.weight",
        "actor_network.module.0.module.bias",
        "terms.critic.critic.module.weight",
        "terms.critic.critic.module.bias",
        "terms.kl.kl.coef",
    ]
    o.ppo(setup.actor, setup.critic, kl=o.KL(1.0)).load_state_dict(loss.state_dict())
    for dtype in (torch.float32, torch.bfloat16):
        batch = setup.batch.apply(lambda x, dtype=dtype: x.to(dtype) if x.is_floating_point() else x)
        assert {value.dtype for value in loss.to(dtype)(batch).values()} == {torch.float32}


def test_a_replaced_actor_is_the_one_that_is_scored():
    first, second = build("categorical"), build("composite")
    loss = o.ppo(first.actor, None)
    loss.actor_network = second.actor
    same(loss(second.batch), o.ppo(second.actor, None)(second.batch))


def test_locked_and_lazily_stacked_batches_work():
    from tensordict import lazy_stack

    setup = build("composite")
    loss = everything(setup)
    batch = setup.batch.set(("collector", "mask"), torch.arange(11) > 1)
    same(loss(lazy_stack(list(batch.clone()))), loss(batch))
    same(loss(batch.clone().lock_()), loss(batch))


def test_a_users_own_term_and_filter():
    class Overconfidence:
        name = "confidence"

        def __call__(self, step):
            p = step.log_prob.exp()
            return o.TermOutput(p * step.read("price"), {"most_likely": o.Max(p)})

    def cheap(view, valid):
        dear = view.number("price") > 5
        return o.FilterOutput(~dear, {"num_dear": o.Sum(dear, valid)})

    loss = o.Objective(None, terms=[Overconfidence()], filters=[cheap])
    out = loss(batch_of(log_prob=f64([0.5, 0.9, 0.25]).log(), price=[1.0, 7, 4]))
    close(torch.stack([out[key] for key in ("loss_confidence", "most_likely", "num_dear")]), [0.75, 0.5, 1])
