"""Values and gradients that verl, NeMo-RL, TRL and TorchRL gave, through the public API."""

import json
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import objectives as o

DATA = json.loads((Path(__file__).parents[1] / "data" / "peer_values.json").read_text())
CASES = [case for case in DATA["cases"] if "quirk" not in case or case["id"].startswith("reinforce_pp")]
REDUCTIONS = {"token_mean": "mean", "constant": "sequence_sum"}
METRICS = {
    "clip_fraction": "clip_fraction",
    "kl_approx": "kl_approx",
    "actor/ppo_kl": "kl_approx",
    "ESS": "ESS",
    "kl": "kl",
}


def cases(kind):
    return pytest.mark.parametrize("case", [c for c in CASES if c["kind"] == kind], ids=lambda c: c["id"])


def inputs(case):
    return {k: torch.tensor(v, dtype=torch.float64) for k, v in DATA[case.get("inputs", "inputs")].items()}


def close(found, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(found.reshape(expected.shape), expected, rtol=1e-6, atol=1e-7)


def token_batch(x):
    kept = (
        "token_mask",
        "log_prob",
        "old_log_prob",
        "generation_log_prob",
        "ref_log_prob",
        "reward_baseline",
    )
    batch = TensorDict({key: x[key] for key in kept}, batch_size=[16])
    batch.update({"group_id": x["group"].long(), "state_value": x["values"], "next": {"reward": x["reward"]}})
    return batch


def make_kl(spec):
    if spec is None:
        return None
    return o.KL(spec["coef"], **{key: spec[key] for key in ("estimator", "input_clamp", "output_clamp")})


def make_surrogate(spec):
    pair = (spec.get("low"), spec.get("high"))
    return {
        "clip": lambda: o.Clip(pair, dual=spec["dual"], max_ratio=spec["max_ratio"]),
        "cispo": lambda: o.CISPO(pair),
        "gmpo": lambda: o.GMPO(pair),
        "sapo": lambda: o.SAPO(tau_pos=spec["tau_pos"], tau_neg=spec["tau_neg"]),
        "reinforce": o.Reinforce,
        "dppo": lambda: o.DPPO(pair, divergence=spec["divergence"], max_weight=spec["max_weight"]),
        "vespo": lambda: o.VESPO(**{key: value for key, value in spec.items() if key != "name"}),
    }[spec["name"]]()


def make_loss(spec, layout):
    ours = {"token": "action"}
    fix = spec["correction"] and o.Correction(
        level=ours.get(spec["correction"]["level"], spec["correction"]["level"]),
        mode=spec["correction"]["mode"],
        min_weight=spec["correction"]["low"],
        max_weight=spec["correction"]["high"],
    )
    terms = [
        o.PolicyTerm(
            make_surrogate(spec["surrogate"]), ratio=ours.get(spec["ratio"], spec["ratio"]), correction=fix
        )
    ]
    if spec["kl"]:
        terms.append(o.KLTerm(make_kl(spec["kl"]), weighted=spec["kl"]["weighted"]))
    reduction = REDUCTIONS.get(spec["reduction"], spec["reduction"])
    filters = [o.Drop("mask_sample")] if spec["use_sample_mask"] else []
    return o.Objective(
        None, terms=terms, layout=layout, filters=filters, reduction=reduction, length=spec.get("length")
    )


@cases("loss")
def test_loss_gradient_and_metrics_equal_the_peers(case):
    x, spec = inputs(case), case["spec"]
    x["log_prob"].requires_grad_()
    if "inputs" in case:
        batch, layout = TensorDict({k: x[k] for k in ("log_prob", "old_log_prob")}, [3, 10]), o.Steps()
    else:
        batch, layout = token_batch(x).set("mask_sample", x["sample_mask"] == 0), o.Tokens()
    out = make_loss(spec, layout)(batch.set("advantage", x[spec["advantage"]]))
    close(out["total"], case["expected"]["loss"])
    close(torch.autograd.grad(out["total"], x["log_prob"])[0], case["expected"]["grad"])
    for theirs, value in case["expected"].get("metrics", {}).items():
        if theirs in METRICS:
            close(out[METRICS[theirs]], value)


def rewhitened(ours, raw, valid, spec):
    """Our whitened values, times the one factor by which the peer's epsilon and Bessel term differ."""
    variance = raw[valid].var(correction=int(spec["unbiased"]))
    theirs = {
        "var": (variance + spec["eps"]).sqrt(),
        "std": variance.sqrt() + spec["eps"],
        "var_floor": variance.clamp_min(spec["eps"]).sqrt(),
        "std_floor": variance.sqrt().clamp_min(spec["eps"]),
    }[spec["eps_on"]]
    return ours * (raw[valid].var() + 1e-8).sqrt() / theirs


def step_advantages(x, spec):
    after = {
        "reward": x["reward"],
        "state_value": x["next_values"],
        "done": x["done"] > 0,
        "terminated": x["terminated"] > 0,
    }
    batch = TensorDict({"state_value": x["values"], "next": after}, [3, 10])
    raw = o.GAE(None, gamma=spec["gamma"], lmbda=spec["lmbda"])(batch)["advantage"]
    if spec["whiten"]:
        batch["advantage"] = rewhitened(o.Whiten()(batch)["advantage"], raw, slice(None), spec["whitening"])
    return batch


def token_advantages(x, spec):
    batch = token_batch(x)
    if spec["use_sample_mask"]:
        batch["collector", "mask"] = x["sample_mask"] > 0
    valid = (x["token_mask"] > 0) & batch.get(("collector", "mask"), torch.ones(16, dtype=torch.bool))[
        :, None
    ]
    group = {"baseline": spec.get("baseline"), "scale": spec.get("scale"), "eps": spec.get("eps") or 0.0}
    if spec["name"] == "group":
        return o.GroupAdvantage(**group)(batch)
    if spec["name"] == "gdpo":
        columns = [batch.copy().set(("next", "reward"), r) for r in x["reward_components"].T]
        raw = sum(
            w * o.GroupAdvantage(**group)(c)["advantage"]
            for w, c in zip(spec["weights"], columns, strict=True)
        )
        o.GDPO(spec["weights"], **group)(batch.set(("next", "reward"), x["reward_components"]))
        valid = slice(None)
    elif spec["name"] == "reinforce_pp":
        to_go = spec["kl"]["accumulate"] if spec["kl"] else True
        o.ReinforcePlusPlus(
            gamma=spec["gamma"], baseline=spec["baseline"], kl=make_kl(spec["kl"]), kl_to_go=to_go
        )(batch)
        raw = batch["value_target"]
    else:
        lmbda = o.LengthAdaptive(spec["length_alpha"]) if spec["length_alpha"] else spec["lmbda"]
        o.TokenGAE(
            None, gamma=spec["gamma"], lmbda=lmbda, kl=make_kl(spec["kl"]), value_lmbda=spec["lmbda_value"]
        )(batch)
        raw = batch["advantage"]
        if spec["whiten"]:
            o.Whiten(layout=o.Tokens())(batch)
    if spec["whiten"]:
        batch["advantage"] = rewhitened(batch["advantage"], raw, valid, spec["whitening"])
    return batch


@cases("advantage")
def test_advantages_equal_the_peers(case):
    batch = (step_advantages if "inputs" in case else token_advantages)(inputs(case), case["spec"])
    close(batch["advantage"], case["expected"]["advantages"])
    if "returns" in case["expected"]:
        close(batch["value_target"], case["expected"]["returns"])


@cases("mask")
def test_log_prob_error_drops_and_reports_as_nemo_rl_does(case):
    x = inputs(case)
    x["log_prob"].requires_grad_()
    batch = token_batch(x).update({"mask_sample": x["sample_mask"] == 0, "advantage": torch.ones(16)})
    out = o.grpo(None, clip=None, filters=[o.LogProbError(case["spec"]["threshold"])])(batch)
    trained = torch.autograd.grad(out["total"], x["log_prob"])[0].any(1)
    assert trained.long().tolist() == case["expected"]["sample_mask"]
    assert len(case["expected"]["metrics"]) == 8
    for name, value in case["expected"]["metrics"].items():
        close(out[name], value)
