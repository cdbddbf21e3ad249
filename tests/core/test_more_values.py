"""The token-side cases of `more_values.json`: what verl, NeMo-RL and TRL gave for the same inputs."""

import json
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import objectives as o
from tests.core.test_peer_values import close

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


@cases("advantage")
def test_the_teachers_advantage_equals_the_peers(case):
    batch = o.TeacherAdvantage(clamp=case["spec"]["clamp"])(batch_for(case["spec"]))
    close(batch["advantage"], case["expected"]["advantages"])


@cases("reward")
def test_the_overlong_penalty_equals_the_peers(case):
    spec = case["spec"]
    batch = o.OverlongPenalty(spec["max_length"], spec["buffer"], factor=spec["factor"])(batch_for(spec))
    close(batch["next", "reward"], case["expected"]["reward"])
