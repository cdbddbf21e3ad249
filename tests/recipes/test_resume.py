"""Going on after an exception, for longer, and under edited options."""

import dataclasses
import json
import os
import signal
import sys
import time

import numpy as np
import pytest
import torch

from objectives.cli import main
from objectives.recipes import ppo
from objectives.recipes.run import Run, RunError, import_function, load_checkpoint
from objectives.recipes.run.checkpoint import save_checkpoint
from objectives.recipes.run.restoring import RandomState
from objectives.recipes.run.snapshot import Snapshot
from objectives_envs import Golf
from tests.recipes.ppo import helpers
from tests.recipes.test_run import Crash, ToyConfig, crash, rows, train


def edit(folder, **options):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def hang_through_two_interrupts():
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)


@pytest.mark.parametrize(
    ("fault", "error"), [(crash, Crash), (hang_through_two_interrupts, KeyboardInterrupt)]
)
def test_a_failed_iteration_leaves_the_last_whole_one(tmp_path, fault, error):
    config, expected = ToyConfig(out=tmp_path / "a", checkpoint_seconds=1e6), train(ToyConfig(out=tmp_path))
    with pytest.raises(error):
        train(config, during={3: fault})
    assert load_checkpoint(config.out)["iteration"] == 3
    assert train(config, resume=True)["last"] == expected["last"] and rows(config.out) == rows(tmp_path)


def test_ppo_resumes_exactly_after_its_environment_raised(tmp_path, monkeypatch):
    config, advance = helpers.tiny(tmp_path / "a", trace=True, kl_target=1e-5), Golf._advance
    ppo.train(dataclasses.replace(config, out=tmp_path / "whole"))
    table, steps = config.out / "metrics.csv", []

    def fail_within_the_third_batch(env, step):
        if table.exists() and table.read_text().count("\n") == 3:
            steps.append(1)
        return crash() if len(steps) == 5 else advance(env, step)

    with monkeypatch.context() as patch, pytest.raises((Crash, RunError)):
        patch.setattr(Golf, "_advance", fail_within_the_third_batch)
        ppo.train(config)
    assert load_checkpoint(config.out)["iteration"] == 2
    ppo.train(config, resume=True)
    assert rows(config.out) == rows(tmp_path / "whole")


def test_a_snapshot_copies_no_trained_weights_and_knows_when_they_have_moved():
    model = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    snapshot = Snapshot(model.state_dict(), [model, optimizer])
    model(torch.randn(3, 2))
    assert snapshot.state["weight"].data_ptr() == model.weight.data_ptr()
    assert snapshot.is_whole() and snapshot.state["num_batches_tracked"] == 1
    optimizer.step()
    assert not snapshot.is_whole()


@pytest.fixture
def finished(tmp_path):
    ppo.train(helpers.tiny(tmp_path, frames=128, anneal_lr=False, kl_coef=0.5, eval_episodes=1))
    return tmp_path


def test_a_finished_run_goes_on_as_if_it_had_been_longer(finished, tmp_path_factory, capsys):
    whole = tmp_path_factory.mktemp("whole")
    ppo.train(helpers.tiny(whole, frames=256, anneal_lr=False, kl_coef=0.5))
    assert main(["resume", str(finished), "--frames", "256", "--device", "cpu:0"]) == 0
    assert rows(finished) == rows(whole)
    saved, printed = json.loads((finished / "config.json").read_text()), capsys.readouterr().out
    assert (saved["frames"], saved["device"]) == (256, "cpu")
    assert "NaN" not in printed and json.loads(printed)["eval_return_stderr"] is None


def test_an_edited_option_takes_effect(finished):
    edit(finished, frames=192, kl_coef=0.25, lr=0.125)
    assert main(["resume", str(finished)]) == 0
    assert [row["kl_coef"] for row in helpers.rows(finished)] == [0.5, 0.5, 0.25]
    assert helpers.rows(finished)[-1]["lr"] == 0.125


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["--steps", "9"], {}, "a ppo run has no --steps. Its length is set by --frames"),
        (["--frames", "64"], {}, "has done 2 iterations"),
        (["--frames", "192"], {"seed": 1}, '"seed" cannot change during a run: it was 0'),
        (["--frames", "192"], {"kl_coef": None}, '"kl_coef"'),
        ([], {"tanh": "maybe"}, '"tanh" in config.json is "maybe". Input should be a valid boolean'),
        ([], {"collector": "fast"}, "Input should be 'sync', 'async' or 'ray'"),
        ([], {"epochs": 1.5}, '"epochs" in config.json is 1.5. Input should be a valid integer'),
        ([], {"lr": 1e39}, "--lr must be at most"),
    ],
)
def test_what_cannot_take_effect_is_refused_and_the_run_stays(finished, capsys, arguments, options, message):
    edit(finished, **options)
    before = {path: path.read_bytes() for path in finished.glob("[!.]*")}
    assert main(["resume", str(finished), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in finished.glob("[!.]*")} == before


@pytest.mark.parametrize(
    "resave", [bytes.rstrip, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n").rstrip()]
)
def test_a_table_that_an_editor_saved_is_read_whole(tmp_path, resave):
    with pytest.raises(Crash):
        train(ToyConfig(out=tmp_path), during={3: crash})
    before, table = rows(tmp_path), tmp_path / "metrics.csv"
    table.write_bytes(resave(table.read_bytes()))
    train(ToyConfig(out=tmp_path), resume=True)
    assert rows(tmp_path)[:3] == before and [row["iteration"] for row in rows(tmp_path)] == list("12345")


def test_a_metric_that_comes_late_gets_a_column(tmp_path):
    with Run(ToyConfig(out=str(tmp_path))) as run:
        run.start(3, shared={})
        for more in ({}, {"late": 7}, {}):
            run.log({"frames": 1, **more})
    assert [row["late"] for row in rows(tmp_path)] == ["", "7", ""]


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_a_checkpoint_with_any_numpy_generator_opens(tmp_path, kind):
    saved, fresh = (getattr(np.random, kind)(seed) for seed in (1, 2))
    save_checkpoint(tmp_path, {"state": saved.state, "old": np.random.RandomState(1).get_state()})
    fresh.state = load_checkpoint(tmp_path)["state"]
    assert fresh.random_raw() == saved.random_raw()


def test_the_random_state_of_a_run_on_a_gpu_loads_without_one():
    state, expected = RandomState().state_dict() | {"torch_xpu": [torch.zeros(8)]}, torch.rand(3)
    RandomState().load_state_dict(state)
    assert torch.equal(torch.rand(3), expected)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Newer(ToyConfig):
    make: object = "new"


def test_a_function_is_saved_by_a_name_that_imports_it():
    assert import_function(Newer.from_json(Newer(make=crash).to_json()).make, "--make") is crash


def test_a_function_without_a_name_trains_and_is_refused_from_the_file(tmp_path):
    train(Newer(out=tmp_path, make=lambda: 0))
    with pytest.raises(RunError, match=r'"make" in config.json is .*lambda.*resume=True'):
        Newer.from_json(json.loads((tmp_path / "config.json").read_text()))


def test_a_script_that_trains_when_it_is_imported_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("from tests.recipes.test_run import *\ntrain(ToyConfig())")
    with pytest.raises(RunError, match="trains when imported"):
        import_function("script.py:crash", "--make")
