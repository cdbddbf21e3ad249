"""The adapter against NeMo-RL's protocol, and against values that NeMo-RL's own code gave."""

import enum
import pickle
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

import objectives as o
from objectives.compat import nemo_rl
from objectives.compat.nemo_rl import LossFunction, NeMoKLTerm
from tests.core.test_peer_values import DATA, close, inputs, make_kl, make_loss
from tests.tools import batch_of, same

CASES = {
    case["id"].removesuffix(".nemo_rl"): case for case in DATA["cases"] if case["id"].endswith("nemo_rl")
}
LOSSES = [name for name, case in CASES.items() if case["kind"] == "loss" and "geometric" not in name]


def config(**changes):
    """The defaults of NeMo-RL's `loss_fn` section, but without a KL."""
    off = ["disable_ppo_ratio", "sequence_level_importance_ratios", "use_kl_in_reward", "use_cispo"]
    off += ["use_importance_sampling_correction", "use_on_policy_kl_approximation", "force_on_policy_ratio"]
    unset = [f"truncated_importance_sampling_{name}" for name in ("type", "ratio", "ratio_min")]
    settings = dict.fromkeys(off, False) | dict.fromkeys([*unset, "ratio_clip_c"])
    settings |= {"token_level_loss": True, "ratio_clip_min": 0.2, "ratio_clip_max": 0.2}
    settings |= {"reference_policy_kl_penalty": 0.0, "reference_policy_kl_type": "k3"}
    settings |= {"kl_input_clamp_value": 20.0, "kl_output_clamp_value": 10.0}
    return SimpleNamespace(**settings | {"positive_example_nll_weight": 0.0} | changes)


def data_of(x, advantage="advantage"):
    entries = {
        "token_mask": x["token_mask"],
        "advantages": x[advantage].reshape(16, -1).expand_as(x["token_mask"]),
        "prev_logprobs": x["old_log_prob"],
        "generation_logprobs": x["generation_log_prob"],
        "reference_policy_logprobs": x["ref_log_prob"],
    }
    return {key: pad(entry, (1, 0)) for key, entry in entries.items()} | {"sample_mask": x["sample_mask"]}


def step(loss_fn, log_prob, data, cuts=(1, 6, 15)):
    """As a worker calls it: by keyword, in micro-batches, of which the last has only a masked row."""
    tokens = (data["token_mask"][:, 1:] * data["sample_mask"][:, None]).sum()
    counts = {"global_valid_seqs": data["sample_mask"].sum(), "global_valid_toks": tokens}
    log_prob, logged = log_prob.detach().requires_grad_(), Counter()
    for rows in torch.arange(len(log_prob)).tensor_split(cuts):
        part = {key: entry[rows] for key, entry in data.items()}
        loss, metrics = loss_fn(next_token_logprobs=log_prob[rows], data=part, **counts)
        loss.backward()
        assert {type(value) for value in metrics.values()} <= {float, int}
        logged.update(metrics)
    return log_prob.grad, logged


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_its_gradient_are_the_recorded_ones(name):
    x, spec, expected = inputs(CASES[name]), CASES[name]["spec"], CASES[name]["expected"]
    objective, data = make_loss(spec | {"use_sample_mask": False}, o.Tokens()), data_of(x, spec["advantage"])
    if spec["kl"] and spec["ratio"] != "on_policy":
        against = spec["kl"]["weight_against"]
        objective.terms["kl"] = NeMoKLTerm(make_kl(spec["kl"]), weighted=against != "log_prob")
        data["generation_logprobs"] = pad(x[against], (1, 0))
    gradient, logged = step(pickle.loads(pickle.dumps(LossFunction(objective))), x["log_prob"], data)
    close(gradient, expected["grad"])
    assert logged["loss"] == pytest.approx(expected["loss"], rel=1e-6)
    assert logged["num_valid_samples"] == 15


@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_a_row_with_half_the_weight_counts_half_in_the_gradient_and_the_metrics(reduction):
    x = inputs(CASES["kl_k3"])
    loss_fn = LossFunction(o.dapo(None, kl=o.KL(0.1), reduction=reduction))
    data = data_of(x) | {"sample_mask": torch.tensor([0.5, 1.0]).repeat(8)}
    gradient, logged = step(loss_fn, x["log_prob"], data)

    twice = torch.cat([torch.arange(16), torch.arange(1, 16, 2)])  # the same shares, with whole weights
    batch = batch_of(**{key: x[key][twice] for key in ("token_mask", "old_log_prob", "ref_log_prob")})
    live = x["log_prob"].requires_grad_()
    batch.update({"log_prob": live[twice], "advantage": x["advantage"][twice]})
    out = loss_fn.objective(batch)
    same(gradient, torch.autograd.grad(out["total"], live)[0])
    for name in ("loss_objective", "loss_kl", "clip_fraction", "kl_approx", "kl", "kl_coef"):
        assert logged[name] == pytest.approx(out[name].item())
    gap, chosen = (x["old_log_prob"] - x["generation_log_prob"])[twice], batch["token_mask"] > 0
    assert logged["token_mult_prob_error"] == pytest.approx(gap.abs().exp()[chosen].mean().item())
    assert logged["gen_kl_error"] == pytest.approx((gap.exp() - 1 - gap)[chosen].mean().item())
    assert "ESS" not in logged  # NeMo-RL would add it up


def test_under_top_p_the_kl_reads_the_unfiltered_log_probs():
    x = inputs(CASES["kl_k3"])
    loss_fn = LossFunction(o.grpo(None, kl=o.KL(0.1, estimator="k2", output_clamp=None)))
    unfiltered = (x["log_prob"] - 0.3).requires_grad_()
    gradient, _ = step(loss_fn, x["log_prob"], data_of(x) | {"curr_logprobs_unfiltered": unfiltered})
    mask = x["token_mask"] * x["sample_mask"][:, None]
    assert loss_fn.reference_policy_kl_penalty == 0.1
    same(gradient, step(LossFunction(o.grpo(None)), x["log_prob"], data_of(x))[0])
    same(unfiltered.grad, 0.1 * mask * (unfiltered.detach() - x["ref_log_prob"]) / mask.sum())


def test_it_declares_its_types_and_what_each_metric_is_divided_by(monkeypatch):
    kinds = {"LossType": "TOKEN_LEVEL SEQUENCE_LEVEL", "LossInputType": "LOGIT LOGPROB"}
    kinds["MetricNormalizer"] = "TOKENS SEQUENCES NONE"
    enums = SimpleNamespace(**{name: enum.Enum(name, members) for name, members in kinds.items()})
    monkeypatch.setitem(sys.modules, "nemo_rl.algorithms.loss.interfaces", enums)

    def surrogate(inputs):
        metrics = {"gains": o.Sum(inputs.advantage > 0), "size": o.Mean(inputs.advantage.abs())}
        return o.Surrogate(inputs.ratio * inputs.advantage, metrics=metrics)

    terms = [o.PolicyTerm(surrogate), o.NLLTerm(where=("next", "reward"))]
    loss_fn = LossFunction(o.Objective(None, terms=terms, layout=o.Tokens(), reduction="sequence_mean"))
    x, declared = inputs(CASES["kl_k3"]), loss_fn.metric_normalizations
    _, logged = step(loss_fn, x["log_prob"], data_of(x) | {"rewards": x["reward"]})
    assert (loss_fn.loss_type.name, loss_fn.input_type.name) == ("SEQUENCE_LEVEL", "LOGPROB")
    assert LossFunction(o.dapo(None)).loss_type.name == "TOKEN_LEVEL"
    assert [declared[name].name for name in ("size", "clip_fraction", "gains")] == [
        "TOKENS",
        "TOKENS",
        "NONE",
    ]
    assert logged["gains"] == x["token_mask"][:15][x["advantage"][:15] > 0].sum()
    assert {name for name in logged if name not in declared} == {"loss", "loss_objective", "loss_nll"}
    assert "nll" not in logged  # a mean over some tokens, whose global count nobody knows


def test_placeholders_for_the_old_log_probs_are_not_trained_on():
    x = inputs(CASES["on_policy"])
    data = data_of(x | {"old_log_prob": 0 * x["old_log_prob"]})
    with pytest.raises(ValueError, match="force_on_policy_ratio"):
        step(LossFunction(o.grpo(None)), x["log_prob"], data)


REFUSED = {
    "has the filter": (o.grpo(None, filters=[o.LogProbError(2.0)]), {}),
    "never update it": (o.grpo(None, kl=o.KL(0.1, adapt=o.Band(0.1))), {}),
    'does not pass "entropy"': (o.grpo(None, entropy_coef=0.1), {}),
    "keeps no reference": (o.grpo(None, kl=o.KL(0.1)), {}),
    "reference_policy_kl_penalty would": (o.grpo(None), {"reference_policy_kl_penalty": 0.1}),
    "reference_policy_kl_penalty=0.2": (o.grpo(None, kl=o.KL(0.1)), {"reference_policy_kl_penalty": 0.2}),
    "kl_output_clamp_value=inf": (
        o.grpo(None, kl=o.KL(0.1)),
        {"reference_policy_kl_penalty": 0.1, "kl_output_clamp_value": None},
    ),
    "use_importance_sampling_correction": (o.grpo(None), {"use_importance_sampling_correction": True}),
    "seq-mask-tis": (
        o.grpo(None, correction=o.Correction()),
        {"truncated_importance_sampling_type": "seq-mask-tis"},
    ),
    "ratio_clip_max=0.28": (o.grpo(None), {"ratio_clip_max": 0.28}),
    "token_level_loss=False": (o.grpo(None), {"token_level_loss": False}),
    "force_on_policy_ratio": (o.grpo(None), {"force_on_policy_ratio": True}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_lost_is_refused(message):
    objective, settings = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        LossFunction(objective, config(**settings))


def test_a_config_that_the_objective_matches_is_taken():
    settings = {"reference_policy_kl_penalty": 0.1, "kl_output_clamp_value": None, "ratio_clip_max": 0.28}
    settings |= {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio": 2.0}
    objective = o.dapo(None, kl=o.KL(0.1, output_clamp=None), correction=o.Correction(max_weight=2.0))
    assert (
        LossFunction(objective, config(**settings, truncated_importance_sampling_type="tis")).objective
        is objective
    )


def kl_config(kl):
    if kl is None:
        return config()
    clamps = {"kl_input_clamp_value": kl["input_clamp"], "kl_output_clamp_value": kl["output_clamp"]}
    penalty = {"reference_policy_kl_penalty": kl["coef"], "reference_policy_kl_type": kl["estimator"]}
    return config(use_kl_in_reward=True, **penalty, **clamps)


def estimate(x, spec):
    mask = x["token_mask"] * (x["sample_mask"][:, None] if spec["use_sample_mask"] else 1)
    given = {"prompt_ids": x["group"].long()[:, None].repeat(1, 3), "rewards": x["reward"], "mask": mask}
    if spec["name"] == "reinforce_pp":
        settings = SimpleNamespace(minus_baseline=bool(spec["baseline"]))
        estimator = nemo_rl.ReinforcePlusPlusAdvantageEstimator(settings, kl_config(spec["kl"]))
        more = {"logprobs_policy": x["old_log_prob"], "logprobs_reference": x["ref_log_prob"]}
        return mask, [estimator.compute_advantage(**given, **more, repeated_batch={})]
    settings = {"gae_gamma": spec["gamma"], "gae_lambda": spec["lmbda"], "gae_lambda_policy": None}
    settings |= {"gae_lambda_value": spec["lmbda_value"], "length_adaptive_alpha": spec["length_alpha"] or 0}
    settings["normalize_advantages"] = spec["whiten"]
    estimator = nemo_rl.GeneralizedAdvantageEstimator(settings, kl_config(spec["kl"]))
    more = {"logprobs": x["old_log_prob"], "reference_logprobs": x["ref_log_prob"], "values": x["values"]}
    return mask, estimator.compute_advantage(**given, **more)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("reinforce_pp", "token_gae"))])
def test_the_advantages_are_the_recorded_ones(name):
    mask, found = estimate(inputs(CASES[name]), CASES[name]["spec"])
    for ours, theirs in zip(found, CASES[name]["expected"].values(), strict=True):
        close(ours * mask, (torch.tensor(theirs, dtype=torch.float64) * mask).tolist())


@pytest.mark.parametrize("name", ["reinforce_pp_kl", "token_gae_kl_k1"])
@pytest.mark.parametrize("clamp", ["input_clamp", "output_clamp"])
def test_the_kl_in_the_reward_heeds_the_configured_clamps(name, clamp):
    x, spec = inputs(CASES[name]), CASES[name]["spec"]
    _, found = estimate(x, spec | {"kl": spec["kl"] | {clamp: 0.2}})
    near = x["old_log_prob"] + (x["ref_log_prob"] - x["old_log_prob"]).clamp(-0.2, 0.2)
    same(found, estimate(x | {"ref_log_prob": near}, spec)[1])
    assert (found[0] - estimate(x, spec)[1][0]).abs().max() > 0.01


def test_a_config_may_be_a_dict_that_leaves_out_what_it_does_not_change():
    settings = {"reference_policy_kl_penalty": 0.1, "use_kl_in_reward": True}
    LossFunction(o.grpo(None), settings)
    nemo_rl.ReinforcePlusPlusAdvantageEstimator({"minus_baseline": True}, settings)
    with pytest.raises(ValueError, match=r"ratio_clip_max=0\.28 would be lost"):
        LossFunction(o.grpo(None), settings | {"ratio_clip_max": 0.28})
    with pytest.raises(ValueError, match="has no reference_policy_kl_penalty"):
        LossFunction(o.grpo(None), {"loss_fn": settings})
