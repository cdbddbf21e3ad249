"""The token-side cases of `more_values.json`: what verl, NeMo-RL and TRL gave for the same inputs."""

import json
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import objectives as o
from tests.core.test_peer_values import close, make_loss

DATA = json.loads((Path(__file__).parents[1] / "data" / "more_values.json").read_text())


def cases(kind):
    found = [case for case in DATA["cases"] if case["kind"] == kind and "inputs" not in case]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["id"])


def batch_for(spec):
    batch = TensorDict({k: torch.tensor(v, dtype=torch.float64) for k, v in DATA["inputs"].items()}, [8])
    batch["next", "reward"] = batch["reward"]
    if spec["use_sample_mask"]:
        batch["collector", "mask"] = batch["sample_mask"] > 0
    return batch


def assert_as_the_peer(out, leaf, case):
    close(out["total"], case["expected"]["loss"])
    close(torch.autograd.grad(out["total"], leaf)[0], case["expected"]["grad"])


@cases("loss")
def test_surrogates_and_corrections_equal_the_peers(case):
    spec = case["spec"]
    batch, layout = batch_for(spec), o.Tokens(old_log_prob=spec.get("old", "old_log_prob"))
    if case["part"] == "TeacherAdvantage":
        loss, batch = o.distill(None), o.TeacherAdvantage()(batch)
    else:
        loss = make_loss(spec | {"use_sample_mask": False}, layout)
        batch["advantage"] = batch[spec["advantage"]]
    if mask := spec.get("off_policy_mask"):
        against = mask["against"].removesuffix("_log_prob")
        loss.terms["objective"].correction = keep = o.OffPolicyMask(mask["threshold"], against=against)
        close(keep(loss.decisions(batch)).amin(1), case["expected"]["keep"])
    log_prob = batch["log_prob"].requires_grad_()
    out = loss(batch)
    assert_as_the_peer(out, log_prob, case)
    if metrics := case["expected"].get("metrics"):
        close(out["clip_fraction"], metrics["actor/pg_clipfrac"])
        close(out["kl_approx"], metrics["actor/ppo_kl"])


@cases("term")
def test_terms_equal_the_peers(case):
    spec, batch = case["spec"], batch_for(case["spec"])
    leaf = batch[spec.get("wrt", "log_prob")].requires_grad_()
    if spec["name"] == "nll":
        # NeMo-RL's VAPO term divides by the 15 selected tokens, not by all 26.
        term = o.NLLTerm(spec["coef"] * (26 / 15 if spec["over"] == "selected" else 1), where=spec["where"])
    else:
        term = o.DistillTerm(divergence=spec["divergence"], beta=spec["beta"] or 0.5, tail=spec["tail"])
        batch["topk_log_prob"] = leaf.log_softmax(-1).gather(-1, batch["teacher_topk_ids"].long())
    assert_as_the_peer(o.Objective(None, terms=[term], layout=o.Tokens())(batch), leaf, case)


@cases("advantage")
def test_the_teachers_advantage_equals_the_peers(case):
    batch = o.TeacherAdvantage(clamp=case["spec"]["clamp"])(batch_for(case["spec"]))
    close(batch["advantage"], case["expected"]["advantages"])


@cases("reward")
def test_the_overlong_penalty_equals_the_peers(case):
    spec = case["spec"]
    batch = o.OverlongPenalty(spec["max_length"], spec["buffer"], factor=spec["factor"])(batch_for(spec))
    close(batch["next", "reward"], case["expected"]["reward"])
