import json
import sys

import pytest

from objectives.cli import main
from tests.recipes.ppo.helpers import flags, rows


def train(out, *more, recipe="ppo", **options):
    return main(["train", recipe, *flags(out=out, **options), "--no-trace", *more])


def only_error(capsys):
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1
    assert printed.err.startswith("objectives: error: ")
    return printed.err


def test_a_run_writes_its_folder_and_prints_its_summary(tmp_path, capsys):
    assert train(tmp_path, "--progress") == 0
    printed, summary = capsys.readouterr(), json.loads((tmp_path / "summary.json").read_text())
    assert summary.keys() >= {"eval_return_before", "eval_return", "frames", "seconds"}
    assert json.loads(printed.out) == summary | {"out": str(tmp_path)} and "3/3" in printed.err
    assert {"config.json", "metrics.csv", "curve.png", "policy.pt"} <= {
        path.name for path in tmp_path.iterdir()
    }


def test_with_the_kl_off_none_is_reported(tmp_path):
    assert train(tmp_path) == 0
    assert not {"kl", "kl_coef", "loss_kl"} & rows(tmp_path)[0].keys()


@pytest.mark.parametrize("options", [{}, {"kl_estimator": "k3"}, {"clip": None}], ids=str)
def test_a_fixed_kl_keeps_its_coefficient(tmp_path, options):
    assert train(tmp_path, kl_coef=0.5, **options) == 0
    for row in rows(tmp_path):
        assert row["kl_coef"] == 0.5 and row["kl"] > 0 and row["loss_kl"] == pytest.approx(0.5 * row["kl"])


@pytest.mark.parametrize(("target", "factor"), [(1e-9, 1.5), (10.0, 0.5)])
def test_an_adaptive_kl_moves_its_coefficient_once_an_iteration(tmp_path, target, factor):
    assert train(tmp_path, kl_coef=0.4, kl_target=target) == 0
    assert [row["kl_coef"] for row in rows(tmp_path)] == pytest.approx([0.4, 0.4 * factor, 0.4 * factor**2])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--env=Nope-v0", "Unknown environment 'Nope-v0'"),
        ("--env=vmas:nope", "VMAS has no scenario 'nope'"),
        ("--epochs=0", "--epochs must be above 0"),
        ("--lr=nan", "--lr must be above 0"),
        ("--gamma=1.5", "--gamma must be from 0 to 1"),
        ("--seed=-1", "--seed must be from 0"),
        ("--num-envs=5", "must be a multiple of --num-envs"),
        ("--device=gpu", "--device gpu cannot be used"),
        ("--device=cuda:99", "--device cuda:99 cannot be used"),
        ("--ray-address=auto", "needs --collector ray"),
    ],
)
def test_a_bad_option_gets_one_line_and_leaves_no_folder(tmp_path, capsys, option, message):
    assert train(tmp_path / "run", option) == 1
    assert message in only_error(capsys) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("option", "named"),
    [("--frmes=3", "--frmes"), ("--frames=many", "--frames"), ("--collector=fast", "'fast'")],
)
def test_an_option_that_cannot_be_read_is_named_and_leaves_no_folder(tmp_path, capsys, option, named):
    assert train(tmp_path / "run", option) == 1
    printed = capsys.readouterr()
    assert named in printed.err and printed.out == "" and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required"), (["train", "dqn"], "invalid choice"), (["resume", "no/such"], "holds no run")],
)
def test_a_bad_command_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in only_error(capsys)


def test_mappo_refuses_a_single_agent(tmp_path, capsys):
    assert train(tmp_path, recipe="mappo", env="golf") == 1
    assert "has a single agent" in only_error(capsys)


@pytest.mark.parametrize(
    ("module", "options", "extra"),
    [("tyro", {}, "train"), ("ray", {"collector": "ray"}, "ray"), ("wandb", {"logger": "wandb"}, "wandb")],
)
def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch, module, options, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert train(tmp_path / "run", **options) == 1
    assert f"[{extra}]" in only_error(capsys) and not (tmp_path / "run").exists()


def test_help_lists_the_options(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", "ppo", "--help"])
    assert stop.value.code == 0 and "--kl-target" in capsys.readouterr().out


def test_a_moved_run_is_evaluated_resumed_and_protected(tmp_path, capsys):
    train(tmp_path / "here")
    trained = json.loads(capsys.readouterr().out)["eval_return"]
    folder = (tmp_path / "here").rename(tmp_path / "there")

    def result(*arguments):
        assert main([*arguments, str(folder)]) == 0
        return json.loads(capsys.readouterr().out)["eval_return"]

    assert result("evaluate") == result("resume") == trained != result("evaluate", "--seed=1")
    (folder / "summary.json").unlink()  # as when a kill comes during the last evaluation
    assert result("resume") == trained and len(rows(folder)) == 3
    assert train(folder) == 1 and "already holds a run" in only_error(capsys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot read"),
        ('{"recipe": "dqn"}', "names the recipe 'dqn'"),
        ('{"recipe": "ppo", "frmes": 1}', "frmes"),
        ('\ufeff{"recipe": "ppo"}\r\n', "no checkpoint yet"),
    ],
)
def test_an_edited_config_file_is_read_or_refused_clearly(tmp_path, capsys, content, message):
    (tmp_path / "config.json").write_text(content, encoding="utf-8")
    assert main(["evaluate", str(tmp_path)]) == 1
    assert message in only_error(capsys)
