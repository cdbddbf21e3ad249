"""People's own data and rewards, through the command."""

import contextlib
import json
import math
import os
import shutil
import signal
import time

import pandas as pd
import pytest
from torch.testing import assert_close

from objectives.cli import main
from objectives.recipes.grpo import GRPOConfig
from objectives.recipes.run import load_checkpoint
from tests.envs.text.test_env import TEMPLATE
from tests.lm.models import tiny_tokenizer
from tests.recipes.grpo import rewards
from tests.recipes.grpo.conftest import REWARDS
from tests.recipes.test_resume import edit

LAYOUTS = {
    "gsm8k": lambda n: {"question": f"{n}+1=", "answer": f"{n} and 1 make <<{n}+1>>.\n#### 7"},
    "math": lambda n: {"problem": f"{n}+1=", "type": "Algebra", "solution": rf"$\boxed{{7}}$, as {n} shows."},
    "verl": lambda n: {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"{n}+1="}],
        "reward_model": {"style": "rule", "ground_truth": n + 1},
        "extra_info": {"index": n},
    },
}


def write(tmp_path, layout):
    pd.DataFrame(map(LAYOUTS[layout], range(25))).to_parquet(tmp_path / "data.parquet")
    return tmp_path / "data.parquet"


@pytest.mark.parametrize("layout", ["gsm8k", "math"])
def test_worked_solutions_train_on_their_final_answer(train, tmp_path, layout):
    run = train("--data", write(tmp_path, layout), "--reward", "exact", "--steps", 15, "--max-new-tokens", 1)
    assert (run.summary["eval_return_before"], run.summary["eval_return"]) == (0, 1)


def test_verls_parquet_and_reward_run_unchanged(train, tiny, tmp_path):
    shutil.copytree(tiny[1], tmp_path, dirs_exist_ok=True)
    tiny_tokenizer(chat_template=TEMPLATE).save_pretrained(tmp_path)
    options = ["--reward", f"{REWARDS}:compute_score", "math"]
    metrics = train("--model", tmp_path, "--data", write(tmp_path, "verl"), *options, "--steps", 1).metrics
    assert metrics["reward_compute_score"] == [1] and 0 <= metrics["reward_math"][0] < 1


def test_each_reward_has_a_weight_and_a_column(train):
    run = train("--reward", f"{REWARDS}:sevens", "--reward", f"{REWARDS}:lengths", "--reward-weights", 2, -1)
    sevens, steps = run.metrics["reward_sevens"], run.metrics["reward_lengths"]
    assert steps == [3, 13, 23] and sevens[0] > 0
    assert run.metrics["reward"] == pytest.approx([2 * a - b for a, b in zip(sevens, steps, strict=True)])
    assert GRPOConfig.from_json(json.loads((run.path / "config.json").read_text())).reward_weights == (2, -1)


@pytest.mark.parametrize("name", ["math.py:score", "math:score"])
def test_a_file_named_like_a_module_is_that_file(train, tmp_path, monkeypatch, name):
    (tmp_path / "math.py").write_text("import math\ndef score(p, c, a):\n    return math.sqrt(25)")
    monkeypatch.chdir(tmp_path)
    assert train("--reward", name, "--steps", 1).summary["eval_return"] == 5


def test_a_first_batch_of_equal_rewards_is_shown(train, capsys):
    train()
    assert "every reward" not in capsys.readouterr().err
    train("--reward", f"{REWARDS}:lengths")
    (warning,) = capsys.readouterr().err.split("every reward of the first batch is 3.0")[1:]
    assert all(f"\n  {name}: " in warning for name in ("prompt", "completion", "answer")) and "+1=" in warning


def hang():
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)


@pytest.mark.parametrize("collector", ["sync", "async"])
@pytest.mark.parametrize(("fault", "status"), [(lambda: 1 / 0, 1), (hang, 130)], ids=["raises", "hangs"])
def test_a_failing_reward_leaves_the_last_whole_step(train, monkeypatch, collector, fault, status):
    unbroken, calls, sevens = train("--collector", collector), [], rewards.sevens

    def fails_once_in_the_third_step(prompt, completion, answer):
        calls.append(1)
        return fault() if len(calls) == 5 + 2 * 32 + 9 else sevens(prompt, completion, answer)

    monkeypatch.setattr(rewards, "sevens", fails_once_in_the_third_step)
    run = train("--collector", collector, status=status)
    assert load_checkpoint(run.path)["iteration"] == 2
    assert main(["resume", str(run.path)]) == 0
    assert run.metrics == unbroken.metrics
    assert_close(run.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.parametrize("command", [["resume", "--steps", "4"], ["evaluate"]], ids=" ".join)
@pytest.mark.parametrize("change", [lambda text: text + "1+1=,2\n", lambda text: text.replace(",1", ",2")])
def test_changed_data_is_refused_by_name_and_resaved_data_is_not(train, tmp_path, capsys, command, change):
    (data := tmp_path / "mine.csv").write_text(
        text := "prompt,answer\n" + "".join(f"{n},1\n" for n in range(25))
    )
    run = train("--data", data, "--steps", 1)
    data.write_text(change(text))
    assert main([*command, str(run.path)]) == 1
    assert f"error: --data {data}" in capsys.readouterr().err and run.summary["frames"] == 32
    (moved := tmp_path / "moved.csv").write_text(text.replace(",", ";"), encoding="utf-16", newline="\r\n")
    edit(run.path, data=str(moved))
    assert main([*command, str(run.path)]) == 0


def test_an_edited_rate_and_coefficient_take_effect(train):
    run = train("--kl-coef", 0.5, "--steps", 1)
    before = run.weights
    edit(run.path, kl_coef=0.25, lr=1e-12)
    assert main(["resume", str(run.path), "--steps", "2"]) == 0
    assert run.metrics["kl_coef"] == [0.5, 0.25]
    assert_close(run.weights, before, atol=1e-9, rtol=0)


def test_a_penalty_may_be_switched_on_and_off(train):
    run = train("--steps", 1)
    for steps, coef in [(2, 0.25), (3, 0)]:
        edit(run.path, kl_coef=coef)
        assert main(["resume", str(run.path), "--steps", str(steps)]) == 0
    assert run.metrics["kl_coef"] == pytest.approx([math.nan, 0.25, math.nan], nan_ok=True)
    assert run.metrics["kl"][1] > 1e-4  # against the starting model, not the resumed one


@pytest.mark.parametrize("option", ["teacher", "eval_prompts"])
def test_an_edit_that_changes_the_task_is_refused_by_name(train, tiny, capsys, option):
    run = train("--steps", 1)
    edit(run.path, **{option: {"teacher": tiny[1], "eval_prompts": 2}[option]})
    assert main(["resume", str(run.path), "--steps", "2"]) == 1
    assert f'"{option}" cannot change' in capsys.readouterr().err


def test_help_leaves_out_the_docstrings_example(capsys):
    with contextlib.suppress(SystemExit):
        main(["train", "grpo", "--help"])
    shown = capsys.readouterr().out
    assert "Train a language model" in shown and ">>>" not in shown


def test_a_run_of_steps_refuses_frames(train, capsys):
    assert main(["resume", str(train("--steps", 1).path), "--frames", "99"]) == 1
    assert "a grpo run has no --frames. Its length is set by --steps" in capsys.readouterr().err
