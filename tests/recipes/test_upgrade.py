"""Run folders that earlier releases really wrote go on as those releases went on with them."""

import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from objectives.cli import main
from objectives.recipes import ppo
from objectives.recipes.run import load_checkpoint
from objectives.recipes.run.report import Report
from tests.data.stored import make
from tests.data.stored.releases import HERE, unpacked

RUNS = [(release, name) for release in make.RELEASES for name in make.up_to(release, make.RUNS)]
CONTROL = [(release, name) for release, name in RUNS if "ppo" in name]
# Equal bit for bit where they were made; another CPU rounds differently.
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def moved(tmp_path, tmp_path_factory, monkeypatch):
    """A copy of a stored run, with the paths in its config.json corrected as a user would."""
    monkeypatch.setattr(Report, "draw_curve", lambda _: None)

    def copy(release, name, state="runs", **edits):
        root = unpacked(release, tmp_path_factory)
        folder = shutil.copytree(root / state / name, tmp_path / state / name)
        text = (folder / "config.json").read_text()
        text = text.replace(f"{make.WORK}/stored_tasks.py", f"{HERE}/stored_tasks.py")
        saved = json.loads(text.replace(str(make.WORK), str(root)))
        (folder / "config.json").write_text(json.dumps(saved | edits))
        return folder

    return copy


def columns(folder):
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    return {name: [float(row[name] or "nan") for row in rows] for name in rows[0] if name != "seconds"}


def weights(folder):
    if (folder / "policy.pt").exists():
        return torch.load(folder / "policy.pt", weights_only=True)
    return load_file(next(folder.glob("model/*.safetensors")))


def assert_ended_as(folder, finished):
    found, expected = columns(folder), columns(finished)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, equal_nan=True, **CLOSE)
    found, expected = weights(folder), weights(finished)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, **CLOSE)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stopped_run_ends_as_it_did_in_its_release(moved, release, name):
    folder = moved(release, name)
    assert main(["resume", str(folder), "--trust-code"]) == 0
    assert_ended_as(folder, moved(release, name, "finished"))
    assert torch.load(folder / "checkpoint.pt", weights_only=False)["format"] == 2
    assert json.loads((folder / "config.json").read_text())["format"] == 2


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_run_gets_the_score_in_its_summary(moved, release, name, capsys):
    folder = moved(release, name, "finished")
    assert main(["evaluate", str(folder), "--trust-code"]) == 0
    expected = json.loads((folder / "summary.json").read_text())["eval_return"]
    assert json.loads(capsys.readouterr().out)["eval_return"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("release", "name"), CONTROL)
def test_a_pickled_policy_and_policy_pt_act_as_the_checkpoint_does(moved, release, name, tmp_path_factory):
    folder = moved(release, name, "finished")
    policy, other = (ppo.load_policy(each, trust_code=True) for each in (folder, moved(release, name)))
    other.load_state_dict(weights(folder))
    pickled = torch.load(unpacked(release, tmp_path_factory) / "policies" / f"{name}.pt", weights_only=False)
    shown = policy.example.apply(lambda x: x + torch.rand_like(x) if x.is_floating_point() else x)
    # As the environment gets them, since the first release kept no bounds in a policy to clip with.
    actions = (policy.translator.decode(each(shown.clone())) for each in (policy, other, pickled))
    expected, *found = (each.to_dict() if hasattr(each, "to_dict") else each for each in actions)
    torch.testing.assert_close(found, [expected, expected], **CLOSE)


@pytest.mark.parametrize(
    ("name", "observation"),
    [
        ("ppo_memory", [0.1, 0.2, -0.1, 0.0]),
        ("mappo_groups", {"fox_0": [0.1, 0.9, 0.4], "fox_1": [0.5, 0.2, 0.0], "hare_0": [0.3, 0.8]}),
    ],
)
def test_a_pickled_policy_still_takes_its_environments_own_observations(
    moved, name, observation, tmp_path_factory
):
    pickled = torch.load(
        unpacked("cdd0c8a", tmp_path_factory) / "policies" / f"{name}.pt", weights_only=False
    )
    loaded = ppo.load_policy(moved("cdd0c8a", name, "finished"), trust_code=True)
    assert pickled.act(observation) == loaded.act(observation)


def test_a_program_that_knows_no_later_option_resumes_and_evaluates_with_the_former_default(moved):
    folder = moved("ccad08a", "ppo_gymnasium")
    saved = json.loads((folder / "config.json").read_text())
    config = ppo.PPOConfig(**{name: v for name, v in saved.items() if name != "recipe"} | {"out": folder})
    assert config.network == "auto"  # which would now give the image a CNN
    summary = ppo.train(config, resume=True)
    assert_ended_as(folder, moved("ccad08a", "ppo_gymnasium", "finished"))
    assert ppo.evaluate(config)["eval_return"] == summary["eval_return"]


def test_an_edit_takes_effect_although_the_checkpoint_records_no_options(moved):
    control, text = moved("ccad08a", "ppo_gymnasium", kl_coef=0.25), moved("ccad08a", "grpo", lr=0.125)
    assert [main(["resume", str(folder), "--trust-code"]) for folder in (control, text)] == [0, 0]
    assert columns(control)["kl_coef"] == [0.5, 0.5, 0.25, 0.25]
    assert load_checkpoint(text)["shared"]["optimizer"]["param_groups"][0]["lr"] == 0.125


def test_reading_an_old_run_changes_none_of_its_files(moved):
    folder = moved("ccad08a", "ppo", "finished")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert [main([command, str(folder)]) for command in ("evaluate", "resume")] == [0, 0]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_config_of_a_later_format_is_refused(moved, capsys):
    assert main(["resume", str(moved("cdd0c8a", "ppo", format=3))]) == 1
    assert "config.json has format 3, not 2. Upgrade tdobjectives" in capsys.readouterr().err
