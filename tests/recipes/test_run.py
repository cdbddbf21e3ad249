"""The plumbing that the recipes share, under a toy recipe."""

import csv
import dataclasses
import json
import os
import resource
import signal
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from objectives.recipes.ppo import PPOConfig
from objectives.recipes.run import Interrupted, Run, RunConfig, RunError, load_checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToyConfig(RunConfig):
    recipe: ClassVar[str] = "toy"
    device: str = "cpu"
    progress: bool = False
    checkpoint_seconds: float = 0.0
    data: Path | None = None
    widths: tuple[int, ...] = (100, 100)


class Crash(Exception):
    pass


def crash():
    raise Crash


def train(config, *, resume=False, during=None):
    """Five steps of a random walk of the weights. `during` maps an iteration to what happens in it."""
    with Run(config, resume=resume) as run:
        model = torch.nn.Linear(*config.widths).requires_grad_(False)
        run.start(5, shared={"model": model})
        if run.iteration == 0:
            run.summary["first"] = model.weight.sum().item()
        for iteration in range(run.iteration, 5):
            model.weight += torch.randn_like(model.weight)
            (during or {}).get(iteration, lambda: None)()
            run.log({"frames": 10 * iteration, "return": model.weight.sum(), "rare": float("nan")})
        return run.finish(last=model.weight.sum().item())


def rows(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: v for name, v in row.items() if name != "seconds"} for row in csv.DictReader(file)]


@pytest.fixture
def config(tmp_path):
    return ToyConfig(out=tmp_path / "my run")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(ToyConfig(out=tmp_path_factory.mktemp("unbroken")))


@pytest.fixture
def crashed(config):
    with pytest.raises(Crash):
        train(config, during={3: crash})
    return config


def assert_resumes_to(unbroken, config):
    result = train(config, resume=True)
    assert (result["first"], result["last"]) == (unbroken["first"], unbroken["last"])
    assert rows(config.out) == rows(Path(unbroken["out"]))


def test_a_run_fills_its_folder(unbroken):
    folder = Path(unbroken["out"])
    assert json.loads((folder / "config.json").read_text())["recipe"] == "toy"
    assert json.loads((folder / "summary.json").read_text()).keys() == {"first", "last", "seconds"}
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert [(row["iteration"], row["rare"]) for row in rows(folder)] == [(str(n), "") for n in range(1, 6)]


def test_rows_are_written_as_the_run_goes(config):
    seen = []
    train(config, during={2: lambda: seen.extend(rows(config.out))})
    assert len(seen) == 2


def test_runs_without_out_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [train(ToyConfig())["out"] for _ in range(2)] == ["runs/toy-1", "runs/toy-2"]


def test_a_folder_that_holds_a_run_is_refused_and_untouched(crashed):
    before = {path: path.read_bytes() for path in crashed.out.iterdir()}
    with pytest.raises(RunError, match=r"already holds a run.*objectives resume '.*my run'"):
        train(crashed)
    assert {path: path.read_bytes() for path in crashed.out.iterdir()} == before


@pytest.mark.parametrize(("out", "message"), [("file", "is a file"), ("file/run", "cannot write")])
def test_an_out_that_cannot_be_a_folder_is_refused(tmp_path, out, message):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RunError, match=message):
        train(ToyConfig(out=tmp_path / out))


def test_a_run_in_progress_cannot_be_resumed_twice(config):
    with pytest.raises(RunError, match="another process is training"):
        train(config, during={1: lambda: train(config, resume=True)})


def test_options_survive_the_config_file(tmp_path):
    config = ToyConfig(data=tmp_path / "données.csv", widths=(3, 4))
    assert ToyConfig.from_json(json.loads(json.dumps(config.to_json()))) == config


def test_a_resumed_run_equals_an_unbroken_one(unbroken, crashed):
    assert_resumes_to(unbroken, crashed)


def test_rows_newer_than_the_checkpoint_and_half_a_row_are_not_doubled(unbroken, crashed):
    (crashed.out / "checkpoint.pt").unlink()  # as when a kill comes between the two renames of a save
    with (crashed.out / "metrics.csv").open("a") as file:
        file.write("4,30,1.")
    assert_resumes_to(unbroken, crashed)


def test_a_run_that_never_saved_starts_over(unbroken, config, capsys):
    with pytest.raises(Crash):
        train(config, during={0: crash})
    assert_resumes_to(unbroken, config)
    assert "no checkpoint yet" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(unbroken, config, number):
    config, handler = dataclasses.replace(config, checkpoint_seconds=1e6), signal.getsignal(number)
    with pytest.raises(Interrupted, match=f"{number.name}, and saved iteration 3"):
        train(config, during={2: lambda: os.kill(os.getpid(), number)})
    assert load_checkpoint(config.out)["iteration"] == 3
    assert signal.getsignal(number) is handler
    assert_resumes_to(unbroken, config)


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda content: content[:-200], lambda content: b"", flip_a_bit])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(unbroken, crashed, damage, capsys):
    latest = crashed.out / "checkpoint.pt"
    latest.write_bytes(damage(latest.read_bytes()))
    assert_resumes_to(unbroken, crashed)
    assert "checkpoint.pt is damaged" in capsys.readouterr().err


def test_without_a_good_checkpoint_nothing_is_overwritten(crashed):
    for path in crashed.out.glob("checkpoint*"):
        path.write_text("junk")
    with pytest.raises(RunError, match=r"checkpoint\.pt is damaged.*previous\.pt is damaged"):
        train(crashed, resume=True)
    assert len(rows(crashed.out)) == 3


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_a_checkpoint_runs_no_code(tmp_path):
    torch.save({"format": 1, "shared": Payload(tmp_path / "ran")}, tmp_path / "checkpoint.pt")
    with pytest.raises(RunError, match="more than tensors"):
        load_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format": 3}, tmp_path / "checkpoint.pt")
    with pytest.raises(RunError, match="has format 3"):
        load_checkpoint(tmp_path)


def test_a_checkpoint_that_does_not_fit_the_options_is_named(crashed):
    with pytest.raises(RunError, match="checkpoint's model does not fit"):
        train(dataclasses.replace(crashed, widths=(2, 2)), resume=True)


def test_a_full_disk_leaves_the_last_good_checkpoint(unbroken, config):
    limits = resource.getrlimit(
        resource.RLIMIT_FSIZE
    )  # past it a write fails part of the way, as on a full disk
    try:
        with pytest.raises(RunError, match=r"cannot write .*checkpoint\.pt: File too large"):
            train(config, during={2: lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_checkpoint(config.out)["iteration"] == 2
    assert not list(config.out.glob("*.partial"))
    assert_resumes_to(unbroken, config)


def test_tensorboard_gets_the_metrics(config):
    train(dataclasses.replace(config, logger="tensorboard"))
    events = EventAccumulator(str(next(config.out.rglob("events.*")))).Reload().Scalars("return")
    assert [event.step for event in events] == [0, 10, 20, 30, 40]
    assert [event.value for event in events] == pytest.approx(
        [float(row["return"]) for row in rows(config.out)]
    )


def test_wandb_gets_the_metrics(config, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    logged = []

    def listen():
        import wandb

        monkeypatch.setattr(wandb.run, "log", lambda payload, **_: logged.append(payload))

    train(dataclasses.replace(config, logger="wandb"), during={0: listen})
    assert [payload["frames"] for payload in logged] == [0, 10, 20, 30, 40]


def test_a_whole_number_that_was_saved_with_a_point_is_an_integer_again():
    config = ToyConfig.from_json({"seed": 3.0, "checkpoint_seconds": 2.0, "out": None})
    assert repr((config.seed, config.checkpoint_seconds, config.out)) == "(3, 2.0, None)"
    assert PPOConfig.from_json({"env_kwargs": {"n": 3}}).env_kwargs == '{"n": 3}'
    assert repr(PPOConfig.from_json({"hidden": [8.0, 4]}).hidden) == "(8, 4)"


@pytest.mark.parametrize(("name", "value"), [("seed", "three"), ("checkpoint_seconds", None)])
def test_a_saved_option_that_is_no_number_is_named(name, value):
    with pytest.raises(RunError, match=f'"{name}" in config.json is {json.dumps(value)}.*(integer|number)'):
        ToyConfig.from_json({name: value})


@pytest.mark.parametrize(
    ("name", "column"),
    [("=1+1/kl", "'=1+1/kl"), (" @a", "' @a"), ("a\0\r\x1b", r"a\x00\r\x1b"), ('é, "a"', 'é, "a"')],
)
def test_a_users_name_stays_text_in_the_table_also_after_a_resume(config, name, column):
    for iterations in (1, 2):
        with Run(config, resume=iterations == 2) as run:
            run.start(iterations, shared={})
            run.log({"frames": 1, "return": 0, name: iterations})
            run.finish()
    assert [row[column] for row in rows(config.out)] == ["1", "2"]
