"""What we register, called by verl's own loss and beside verl's own functions."""

import itertools

import pytest

pytest.importorskip("verl")

import numpy as np
import torch
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos
from verl.workers.config import ActorConfig

import objectives as o
from objectives.compat.verl import register
from tests.core.test_peer_values import inputs
from tests.tools import close, f64, same

MODES = ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
NAMES = (f"ours{count}" for count in itertools.count())


def registered(objective=None, advantage=None):
    register(name := next(NAMES), objective, advantage)
    return core_algos.get_adv_estimator_fn(name) if objective is None else core_algos.get_policy_loss_fn(name)


def with_surrogate(surrogate):
    return o.Objective(None, terms=[o.PolicyTerm(surrogate)], layout=o.Tokens())


def step(loss_fn, mode, ranks=2, weighted=False, **settings):
    """The gradient and the metrics of uneven micro-batches. The last has only an emptied row."""
    x, config = inputs({}), ActorConfig(strategy="fsdp", rollout_n=4, use_dynamic_bsz=True, **settings)
    mask, live = (x["token_mask"] * x["sample_mask"][:, None]).bool(), x["log_prob"].requires_grad_()
    weights = (x["old_log_prob"] - x["generation_log_prob"]).exp()
    if ranks:
        counts = {"batch_num_tokens": mask.sum().item(), "global_batch_size": 16, "dp_size": ranks}
        config.global_batch_info.update(counts, loss_scale_factor=config.loss_scale_factor)
    logged = []
    for rows in torch.arange(16).tensor_split([1, 6, 15] if ranks else []):
        loss, metrics = loss_fn(
            old_log_prob=x["old_log_prob"][rows],
            log_prob=live[rows],
            advantages=x["advantage"][rows, None].expand_as(mask[rows]),
            response_mask=mask[rows],
            loss_agg_mode=mode,
            config=config,
            rollout_is_weights=weights[rows] if weighted else None,
        )
        loss.backward()
        logged.append(metrics)
    return live.grad, logged


@pytest.mark.parametrize(
    "options", [{}, {"weighted": True, "loss_scale_factor": 7}, {"ranks": None}], ids=str
)
@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_is_verls_in_every_aggregation_mode(mode, options):
    objective = o.Objective(None, terms=[o.PolicyTerm(o.Clip((0.2, 0.28), dual=3.0))], layout=o.Tokens())
    found, ours = step(registered(objective), mode, clip_ratio_high=0.28, **options)
    wanted, theirs = step(core_algos.get_policy_loss_fn("vanilla"), mode, clip_ratio_high=0.28, **options)
    assert wanted.abs().max() > 1e-3
    same(found, wanted, 1e-7)
    assert [each["actor/kl_approx"] for each in ours] == pytest.approx([m["actor/ppo_kl"] for m in theirs])


@pytest.mark.parametrize(
    ("name", "objective", "mode", "settings"),
    [
        ("vanilla", o.grpo(None), "token-mean", {"clip_ratio_c": 1.1}),
        ("vanilla", o.dr_grpo(None, length=7), MODES[-1], {"clip_ratio_c": 1e9, "loss_scale_factor": 7}),
        ("gspo", o.gspo(None, clip=0.1), MODES[2], {"clip_ratio_low": 0.1, "clip_ratio_high": 0.1}),
        ("cispo", o.cispo(None, clip=0.2), "token-mean", {}),
    ],
)
def test_presets_have_the_gradient_of_verls_losses(name, objective, mode, settings):
    wanted, _ = step(core_algos.get_policy_loss_fn(name), mode, **settings)
    same(step(registered(objective), mode, **settings)[0], wanted, 1e-7)
    assert getattr(objective.terms["objective"].surrogate, "dual", None) is None


@pytest.mark.parametrize(
    ("message", "objective", "settings"),
    [
        ("Set loss_agg_mode=seq-mean-token-mean", o.gspo(None), {}),
        ("Set loss_agg_mode=seq-mean-token-sum-norm", o.dr_grpo(None, length=7), {}),
        ("clip_ratio_high=0.28 would be lost", o.grpo(None), {"clip_ratio_high": 0.28}),
        ("tau_pos=2.0 would be lost", with_surrogate(o.SAPO()), {"tau_pos": 2.0}),
        ("tau_neg=3.0 would be lost", with_surrogate(o.SAPO(tau_pos=2)), {"tau_pos": 2.0, "tau_neg": 3.0}),
        ("clip_ratio_low=0.1 would be lost", with_surrogate(o.DPPO()), {"clip_ratio_low": 0.1}),
        ("clip_ratio_c=5.0 would be lost", with_surrogate(o.DPPO()), {"clip_ratio_c": 5.0}),
        ("clip_ratio_high=0.3 would be lost", with_surrogate(o.GMPO(0.4)), {"clip_ratio_high": 0.3}),
        ("set use_kl_loss", o.grpo(None, kl=o.KL(0.1)), {}),
        ("set entropy_coeff", o.grpo(None, entropy_coef=0.1), {}),
        ("rollout_correction", o.grpo(None, correction=o.Correction()), {}),
        ("has the filter", o.grpo(None, filters=[o.Drop("overlong")]), {}),
    ],
)
def test_what_would_be_lost_is_refused(message, objective, settings):
    with pytest.raises(ValueError, match=message):
        step(registered(objective), "token-mean", **settings)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("grpo", o.GroupAdvantage()),
        ("rloo", o.GroupAdvantage(baseline="leave_one_out", scale=None)),
        ("reinforce_plus_plus", o.ReinforcePlusPlus()),
    ],
)
def test_the_advantages_are_verls(name, module, per_token):
    x = inputs({})
    mask, ids = x["token_mask"].long(), np.array([f"prompt {row % 4}" for row in range(16)], dtype=object)
    if name == "reinforce_plus_plus":  # verl's ends a return at a tool's output
        mask = mask.cummax(1).values * mask.flip(1).cummax(1).values.flip(1)
    last = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    rewards = last * x["reward"][:, None] + per_token * mask * torch.randn(mask.shape)
    if name != "reinforce_plus_plus":
        mask[3] = 0  # as verl's rejection sampling does
    given = {"token_level_rewards": rewards, "response_mask": mask, "config": AlgoConfig(), "index": ids}
    found, wanted = registered(advantage=module)(**given), core_algos.get_adv_estimator_fn(name)(**given)
    same([each * mask for each in found], [each * mask for each in wanted], 1e-6)


@pytest.mark.parametrize("earlier", [0.0, 4.0])
def test_a_reward_on_a_tools_last_token_counts(earlier):
    rewards = f64([[earlier, 0, 0, 1, 0], [0, 0, 0, 0, 0]])
    given = {
        "token_level_rewards": rewards,
        "response_mask": torch.tensor([[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]),
    }
    found, _ = registered(advantage=o.GroupAdvantage(scale=None))(**given, index=np.array(["a", "a"]))
    close(found, (1 + earlier) / 2 * f64([[1, 1, 0, 0, 0], [-1, 0, 0, 0, 0]]))
    _, returns = registered(advantage=o.ReinforcePlusPlus(gamma=0.5))(**given)
    close(returns[0], [earlier + 0.5, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("message", "module", "settings"),
    [
        ("gamma=0.9 would be lost", o.ReinforcePlusPlus(), {"gamma": 0.9}),
        ("norm_adv_by_std_in_grpo", o.GroupAdvantage(), {"norm_adv_by_std_in_grpo": False}),
        ("use_kl_in_reward", o.ReinforcePlusPlus(kl=o.KL(0.1)), {}),
        ("filter_groups", o.FlagUniformGroups(), {}),
        ("adv_estimator=gae", o.TokenGAE(None, gamma=1.0, lmbda=1.0), {}),
    ],
)
def test_an_advantage_that_would_lose_something_is_refused(message, module, settings):
    with pytest.raises(ValueError, match=message):
        registered(advantage=module)(torch.ones(2, 2), torch.ones(2, 2), AlgoConfig(**settings))
