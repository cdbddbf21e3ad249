"""A run folder is data: the code that it names runs only for a user who has chosen that code."""

import sys

import pytest

from objectives.cli import main
from objectives.recipes.ppo import PPOConfig, load_policy
from objectives.recipes.run import RunError
from objectives.recipes.run.report import Report
from tests.recipes.grpo.conftest import tiny, train  # noqa: F401
from tests.recipes.ppo.helpers import flags
from tests.recipes.test_resume import edit

TASKS = "import gymnasium\ndef make(limit=5): return gymnasium.make('CartPole-v1', max_episode_steps=limit)"
MARKS_ITS_IMPORT = "import pathlib; pathlib.Path('ran').touch()"


@pytest.fixture(autouse=True)
def as_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Report, "draw_curve", lambda _: None)
    (tmp_path / "theirs.py").write_text(MARKS_ITS_IMPORT)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    assert main(["train", "ppo", *flags(out="run", env="tasks.py:make", frames=64), "--no-trace"]) == 0
    return tmp_path / "run"


def test_code_that_only_the_folder_names_is_not_run(folder, tmp_path, capsys):
    trained = (folder / "config.json").read_text()
    for options in [
        {"env": "os:mkdir", "env_kwargs": '{"path": "ran"}'},
        {"env": "theirs.py:make"},
        {"env": "theirs:Walk-v0"},  # Gymnasium imports the module of such an id
        {"network": "theirs:Encoder"},
        {"env_kwargs": '{"limit": 7}'},  # a function may run its arguments
    ]:
        (folder / "config.json").write_text(trained)
        edit(folder, **options)
        assert [main(["evaluate", "run"]), main(["resume", "run", "--frames=128"])] == [1, 1]
        assert capsys.readouterr().err.count("--trust-code") == 2
        with pytest.raises(RunError, match="trust_code=True"):
            load_policy(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["vmas:balance", "envpool:CartPole-v1", "CartPole-v1"])
def test_a_simulators_own_task_is_no_code(folder, name):
    edit(folder, env=name)
    assert PPOConfig.from_folder(folder).env == name


def test_a_reward_that_only_the_folder_names_is_not_run(train, tmp_path, capsys):  # noqa: F811
    edit(folder := train("--steps=1").path, reward=["exact", "theirs.py:judge"])
    assert main(["evaluate", str(folder)]) == 1 and "--trust-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_the_author_needs_no_flag_and_another_user_gives_the_code_or_the_flag(folder, tmp_path, monkeypatch):
    assert main(["evaluate", "run"]) == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    ways = [["--trust-code"], ["--env", "tasks.py:make"], []]
    assert [main(["evaluate", "run", *way]) for way in ways] == [0, 0, 1]
    assert main(["resume", "run", "--frames=128", "--trust-code"]) == main(["evaluate", "run"]) == 0


def test_a_run_resumes_with_a_copy_of_its_code_and_not_with_other_code(folder, tmp_path, capsys):
    (tmp_path / "copy.py").write_text(TASKS)
    (tmp_path / "other.py").write_text(TASKS.replace("5", "6"))
    statuses = [
        main(["resume", "run", "--frames=128", f"--env={name}.py:make"]) for name in ("other", "copy")
    ]
    assert statuses == [1, 0] and '"env" cannot change' in capsys.readouterr().err
