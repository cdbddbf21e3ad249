import functools
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.testing import assert_close
from transformers import PreTrainedModel

from objectives.cli import main
from objectives.recipes.grpo import GRPOConfig, loop, model
from objectives.recipes.run import RunError
from tests.recipes.grpo.conftest import REWARDS, Folder, count_loads


def starting_weights(tiny):
    return hf.AutoModelForCausalLM.from_pretrained(tiny[1]).state_dict()


def test_two_steps_with_the_real_model_fill_the_run_folder(tmp_path, capsys):
    options = ["--steps", "2", "--prompts-per-step", "1", "--group-size", "4", "--eval-prompts", "2"]
    assert main(["train", "grpo", *options, "--out", str(tmp_path)]) == 0

    run = Folder(tmp_path)
    assert "first ratio" not in capsys.readouterr().err
    assert {"config.json", "curve.png", "answers_before.jsonl"} <= {path.name for path in tmp_path.iterdir()}
    assert {"eval_return_before", "eval_return", "seconds"} <= set(run.summary)
    assert run.metrics["frames"] == [4, 8]
    assert run.metrics["kl_approx"] == pytest.approx([0, 0], abs=1e-3)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
    for large in (tmp_path / "checkpoint.pt", tmp_path / "model" / "model.safetensors"):
        large.unlink()


@pytest.mark.parametrize(
    "options",
    [
        ["--objective", "grpo"],
        ["--objective", "dapo", "--epochs", "2", "--minibatches", "2"],
        ["--objective", "dr_grpo"],
        ["--objective", "gspo"],
        ["--objective", "cispo"],
        ["--kl-coef", "0.01", "--kl-in", "reward", "--kl-estimator", "k1"],
        ["--collector", "async"],
        ["--lora-rank", "4", "--lr", "0.01", "--dtype", "bfloat16", "--kl-coef", "0.01"],
        ["--bf16", "--kl-coef", "0.01", "--temperature", "0.8"],
    ],
    ids=" ".join,
)
def test_the_model_learns_and_the_audit_raises_no_alarm(train, capsys, options):
    run = train("--steps", 15, *options)
    assert "audit" not in capsys.readouterr().err
    assert run.summary["eval_return_before"] < 0.2
    assert run.summary["eval_return"] > 0.8


def test_the_saved_model_is_the_one_that_was_evaluated(train, capsys):
    run = train("--steps", 15)
    answers = [json.loads(line) for line in (run.path / "answers.jsonl").read_text().splitlines()]
    assert len({answer["prompt"] for answer in answers}) == run.summary["eval_prompts"] == 5
    assert sum(answer["completion"].count("7") / 20 for answer in answers) == pytest.approx(
        run.summary["eval_return"]
    )
    assert train("--model", run.path / "model").summary["eval_return_before"] == run.summary["eval_return"]

    assert main(["evaluate", str(run.path)]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["eval_return"] == run.summary["eval_return"]


def test_the_built_in_task_is_evaluated_by_accuracy_whatever_the_reward(train):
    run = train("--data", "None", "--eval-prompts", 33, "--steps", 15)
    assert run.metrics["reward"][-1] > 0.8
    assert (run.summary["eval_return"], run.summary["eval_prompts"]) == (0, 33)


def test_eval_data_takes_the_place_of_held_out_prompts(train, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"prompt": "=1+é"}')
    run = train("--eval-data", tmp_path / "test.jsonl")
    assert json.loads((run.path / "answers.jsonl").read_text())["prompt"] == "=1+é"


@pytest.mark.parametrize("side", [None, "loss", "reward"])
def test_the_reference_is_loaded_and_scored_only_with_a_kl(train, monkeypatch, side):
    loaded = count_loads(monkeypatch)
    metrics = train(*([] if side is None else ["--kl-coef", 0.1, "--kl-in", side])).metrics
    assert len(loaded) == (1 if side is None else 2)
    assert ("kl" in metrics, "loss_kl" in metrics) == (side is not None, side == "loss")
    if side is not None:
        assert metrics["kl"][0] == pytest.approx(0, abs=1e-6)
        assert metrics["kl"][-1] > 1e-3


@pytest.mark.parametrize("side", ["loss", "reward"])
def test_a_strong_kl_holds_the_model_back(train, side):
    weak, strong = (train("--steps", 12, "--kl-coef", coef, "--kl-in", side).metrics for coef in (1e-3, 10))
    assert strong["kl"][-1] < weak["kl"][-1] / 3


def test_the_kl_options_reach_the_kl(train):
    def second_kl(*options):
        return train("--kl-coef", 0.1, "--steps", 2, "--kl-estimator", *options).metrics["kl"][1]

    assert second_kl("k2", "--kl-input-clamp", 1e-3) == pytest.approx(1e-3**2 / 2, rel=0.05)
    assert second_kl("abs", "--kl-output-clamp", 1e-3) == pytest.approx(1e-3, rel=0.05)


def test_an_adaptive_coefficient_moves_once_a_step(train):
    metrics = train("--kl-coef", 0.1, "--kl-target", 1e-5, "--steps", 4).metrics
    assert metrics["kl_coef"] == pytest.approx([0.1, 0.05, 0.075, 0.1125])


def test_unrewarded_samples_are_counted_and_are_no_baseline_for_the_rest(train, tiny):
    run = train("--reward", f"{REWARDS}:only_short")
    assert all(0 < count < 32 for count in run.metrics["num_unrewarded"])
    assert run.metrics["reward"] == [1, 1, 1]
    assert_close(run.weights, starting_weights(tiny), atol=0, rtol=0)


def test_overlong_answers_are_masked_on_request(train):
    metrics = train("--mask-overlong").metrics
    assert metrics["num_mask_sample_filtered"] == [32 * share for share in metrics["overlong_fraction"]]
    assert metrics["num_mask_sample_filtered"][0] > 0


def test_the_overlong_buffer_charges_by_length_and_shortens_the_answers(train):
    metrics = train("--reward", f"{REWARDS}:lengths", "--overlong-buffer", 4, "--steps", 6).metrics
    charged = [a - b for a, b in zip(metrics["reward_unpenalised"], metrics["reward"], strict=True)]
    assert charged == pytest.approx([length / 4 for length in metrics["answer_tokens"]], abs=1e-4)
    assert metrics["answer_tokens"][-1] < metrics["answer_tokens"][0] - 1


def test_a_student_learns_from_its_teacher_without_answers(train, tiny, tmp_path, capsys):
    teacher = train("--steps", 12).path / "model"
    (data := tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"{n}+1=\n" for n in range(25)))
    run = train("--teacher", teacher, "--data", data, "--reward", "exact", "--steps", 15)
    assert "warning" not in capsys.readouterr().err
    assert run.metrics["teacher_kl"][-1] < run.metrics["teacher_kl"][0] / 4
    assert json.loads((run.path / "answers.jsonl").read_text().splitlines()[0])["completion"] == "7777"
    itself = train("--teacher", tiny[1], "--group-size", 1, "--steps", 1)
    assert itself.metrics["teacher_kl"] == pytest.approx([0], abs=1e-5)


def test_a_teacher_with_other_tokens_is_refused(train, tiny, tmp_path, capsys):
    tokenizer = hf.AutoTokenizer.from_pretrained(teacher := shutil.copytree(tiny[1], tmp_path / "teacher"))
    tokenizer.add_tokens(["d"])
    tokenizer.save_pretrained(teacher)
    train("--teacher", teacher, status=1)
    assert "its vocabulary is not that of --model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option", [["--micro-batch-tokens", "30"], ["--activation-checkpointing"]], ids=" ".join
)
def test_saving_memory_does_not_change_the_update(train, option):
    assert_close(train(*option).metrics, train().metrics, atol=1e-4, rtol=1e-3)


def test_checkpointing_is_turned_on_by_its_older_name_where_the_new_one_is_missing(train, monkeypatch):
    called = []
    monkeypatch.delattr(PreTrainedModel, "activation_checkpointing_enable", raising=False)
    monkeypatch.setattr(PreTrainedModel, "gradient_checkpointing_enable", lambda model: called.append(model))
    train("--activation-checkpointing")
    assert len(called) == 1


@pytest.mark.parametrize("name", ["my_reward:score", "sub/my_reward.py:score"])
def test_a_reward_is_found_beside_the_user(train, tmp_path, monkeypatch, name):
    file = tmp_path / ("sub" if "/" in name else "") / "my_reward.py"
    file.parent.mkdir(exist_ok=True)
    file.write_text("def score(prompt, completion, answer):\n    return 5")
    monkeypatch.chdir(tmp_path)
    try:
        assert train("--reward", name).summary["eval_return"] == 5
    finally:
        sys.modules.pop("my_reward", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--group-size", 1], "--group-size must be 2 or more"),
        (["--temperature", 0], "--temperature must be above 0"),
        (["--kl-in", "reward"], "need a --kl-coef"),
        (["--kl-coef", 0.1, "--kl-estimator", "k1"], "k1 has a mean gradient of 0"),
        (["--max-log-prob-error", 0.5], "--max-log-prob-error must be 1 or more"),
        (["--minibatches", 5], "must divide"),
        (["--sampler-device", "cpu"], "needs --collector async"),
        (["--data", "absent.csv"], "cannot read absent.csv"),
        (["--data", __file__], "line 1: no header names a column"),
        (["--max-prompt-tokens", 5], "data.csv, line"),
        (["--max-new-tokens", 5000], "leaves no room"),
        (["--model", "./absent"], "cannot load --model ./absent"),
        (["--reward", "sevens"], "must be module:function"),
        (["--reward", "absent.py:f"], "there is no file absent.py"),
        (["--reward", "absent:f"], "No module named 'absent'"),
        (["--reward", f"{REWARDS}:absent"], "has no attribute 'absent'"),
        (["--reward", f"{REWARDS}:of_one_argument"], "function of (prompt, completion, answer)"),
        (["--reward", f"{REWARDS}:wrapped"], "does not tell how to call it"),
        (["--reward-weights", 1, 2], "a number for each of 1 rewards, but has 2"),
        (["--reward-weights", "nan"], "must be finite"),
        (["--answer-column", "anwser"], '"anwser" is missing'),
        (["--data", "None", "--prompt-column", "q"], "--prompt-column needs --data"),
        (["--overlong-buffer", 5], "--overlong-buffer must be from 1 to 4"),
        (["--teacher", "./absent"], "cannot load --teacher ./absent"),
        (["--teacher", "./absent", "--refill"], "Leave out --refill"),
        (["--lora-rank", 0], "--lora-rank must be above 0"),
        (["--chat-template-kwargs", "[1]"], "--chat-template-kwargs must be a JSON object"),
        (["--chat-template-kwargs", '{"think": 1}'], "'think', which the model's chat template does not"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(train, capsys, options, message):
    run = train(*options, status=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not run.path.exists()


def test_a_reward_that_raises_is_reported_with_its_row(train, capsys):
    train("--reward", f"{REWARDS}:broken", status=1)
    assert "ZeroDivisionError" in (error := capsys.readouterr().err) and "data.csv, line" in error


@pytest.fixture
def edited_loop(tiny, tmp_path):
    """Trains with a copy of loop.py, in which one piece of text is replaced."""

    def run(old="", new=""):
        source = Path(loop.__file__).read_text()
        assert old in source
        (file := tmp_path / "my_loop.py").write_text(source.replace(old, new, 1))
        spec = importlib.util.spec_from_file_location("my_loop", file)
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
        options = {"model": tiny[1], "data": tiny[3], "reward": tiny[5], "max_new_tokens": 4, "lr": 0.02}
        copy.train(GRPOConfig(**options, steps=3, device="cpu", progress=False, out=tmp_path / "copy"))
        return Folder(tmp_path / "copy")

    return run


def test_a_copy_of_the_loop_trains_like_the_command(edited_loop, train):
    assert edited_loop().metrics == train().metrics


def test_a_first_batch_that_the_audit_proves_wrong_stops_the_run(edited_loop):
    colder = "model.scorer.temperature = 0.3; batch = rollouts.collect(step); model.scorer.temperature = 1.0"
    with pytest.raises(RunError, match=r"fails the audit \(temperature\)"):
        edited_loop("batch = rollouts.collect(step)", colder)


def test_a_batch_that_makes_the_loss_non_finite_is_audited(edited_loop, tmp_path):
    spoiled = 'batch = advantage(batch); batch["advantage"] *= torch.nan if step == 1 else 1'
    with pytest.raises(RunError, match=r'not finite.*"advantage"'):
        edited_loop("batch = advantage(batch)", spoiled)
    assert Folder(tmp_path / "copy").metrics["iteration"] == [1]


def test_a_non_finite_step_never_reaches_the_weights(edited_loop, tiny, monkeypatch, tmp_path):
    start, loaded = starting_weights(tiny), count_loads(monkeypatch)
    hook = "model.network.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan); replica ="
    with pytest.raises(RunError, match="not finite"):
        edited_loop("replica =", hook)
    assert_close(loaded[0].state_dict(), start, atol=0, rtol=0)
    assert not (tmp_path / "copy" / "summary.json").exists()


@pytest.mark.parametrize("more", [[], ["--activation-checkpointing"]], ids=" ".join)
def test_compiled_blocks_give_the_same_update_from_graphs_that_serve_every_batch(train, monkeypatch, more):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    monkeypatch.setattr(model, "can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    options = ["--micro-batch-tokens", 30, "--prompts-per-step", 2, "--steps", 5, *more]
    compiled = train("--compile", *options)

    assert 0 < len(graphs) <= 4 and len(calls) > 40  # with and without gradients; one row and several
    assert compiled.summary["compile_seconds"] > 0
    assert_close(compiled.metrics, train(*options).metrics, atol=1e-4, rtol=1e-3)
