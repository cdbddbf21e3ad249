"""Adapters, and the dtype of what is frozen and what is saved."""

import json
import resource
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from objectives.cli import main
from objectives.recipes.grpo import GRPOConfig, LanguageModel
from objectives.recipes.grpo.model.loading import Pretrained
from objectives.recipes.run import load_checkpoint
from tests.lm.models import tiny_tokenizer
from tests.recipes.grpo.conftest import count_loads
from tests.recipes.test_resume import edit

LORA = ["--lora-rank", 2, "--lr", 0.01]


def adapter_of(run):
    return load_file(run.path / "model" / "adapter_model.safetensors")


def test_only_an_adapter_is_trained_and_saved_and_the_reference_is_no_second_model(train, tiny, monkeypatch):
    start, loaded = load_file(f"{tiny[1]}/model.safetensors"), count_loads(monkeypatch)
    run = train(*LORA, "--kl-coef", 0.01, "--activation-checkpointing")
    (network,) = loaded
    kept = {name.replace(".base_layer", ""): weight for name, weight in network.state_dict().items()}
    assert_close({name: kept[name] for name in start}, start, atol=0, rtol=0)
    assert all("lora_" in name for name in [*load_checkpoint(run.path)["shared"]["policy"], *adapter_of(run)])
    assert not (run.path / "model" / "model.safetensors").exists()
    assert run.metrics["kl"][0] == pytest.approx(0, abs=1e-6) and run.metrics["kl"][-1] > 1e-3
    assert peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "model").peft_config["default"].r == 2


def test_an_adapter_goes_on_training_with_its_start_as_the_reference(train, capsys):
    first = train(*LORA, "--steps", 8)
    assert main(["evaluate", str(first.path)]) == 0
    evaluated = json.loads(capsys.readouterr().out.splitlines()[-1])["eval_return"]
    for file in (first.path / "model").glob("tokenizer*"):  # PEFT itself saves none
        file.unlink()
    assert GRPOConfig(model=str(first.path / "model")).lr == 1e-4
    second = train("--model", first.path / "model", "--kl-coef", 0.01, "--temperature", 3)
    assert second.summary["eval_return_before"] == first.summary["eval_return"] == evaluated > 0
    assert second.metrics["kl"][0] == pytest.approx(0, abs=1e-6) and second.metrics["kl"][-1] > 1e-4
    assert not any(map(torch.equal, adapter_of(first).values(), adapter_of(second).values()))
    train("--model", first.path / "model", "--lora-rank", 4, status=1)
    assert "an adapter of rank 2" in capsys.readouterr().err


def test_an_adapter_resumes_exactly_after_the_end(train):
    whole, run = (train(*LORA, "--kl-coef", 0.1, "--refill", "--steps", steps) for steps in (4, 2))
    assert main(["resume", str(run.path), "--steps", "4"]) == 0
    assert run.metrics == whole.metrics
    assert_close(adapter_of(run), adapter_of(whole), atol=0, rtol=0)


def test_frozen_weights_take_the_dtype_and_trained_ones_stay_float32(tiny):
    model = LanguageModel(GRPOConfig(model=tiny[1], lora_rank=2, dtype="bfloat16"), torch.device("cpu"))
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.network.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert model.load_teacher(tiny[1]).model.dtype == torch.bfloat16


@pytest.fixture
def small(tiny, tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(tiny[1], dtype=torch.bfloat16).save_pretrained(tmp_path / "small")
    tiny_tokenizer().save_pretrained(tmp_path / "small")
    return str(tmp_path / "small")


@pytest.mark.parametrize(("option", "dtype"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)])
def test_trained_weights_are_saved_in_float32_unless_asked_otherwise(train, small, option, dtype):
    run = train("--model", small, "--dtype", option)
    assert {weight.dtype for weight in load_file(run.path / "model/model.safetensors").values()} == {dtype}
    assert hf.AutoConfig.from_pretrained(run.path / "model").dtype == dtype
    trained = load_checkpoint(run.path)["shared"]["policy"]
    assert {weight.dtype for weight in trained.values()} == {torch.float32}
    assert_close(run.weights, {name: weight.to(dtype) for name, weight in trained.items()}, atol=0, rtol=0)


def test_generation_settings_that_transformers_objects_to_are_saved_as_they_came(train, small):
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 5]}  # without do_sample
    Path(small, "generation_config.json").write_text(json.dumps(settings))
    saved = json.loads((train("--model", small).path / "model/generation_config.json").read_text())
    assert saved.items() >= settings.items() and not saved.get("do_sample")


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_frozen_bfloat16_is_kept_off_a_cpu_also_if_the_configuration_names_no_dtype(
    tiny, tmp_path, stored, named
):
    hf.AutoModelForCausalLM.from_pretrained(tiny[1], dtype=stored).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if named or k != "dtype"})
    )
    found = [Pretrained(str(tmp_path), "auto", torch.device(name)).frozen().dtype for name in ("cuda", "cpu")]
    assert found == [torch.bfloat16 if stored is torch.bfloat16 else torch.float32, torch.float32]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("options", [[], LORA], ids=["whole", "adapter"])
def test_a_full_disk_leaves_the_old_model_folder_and_the_next_try_the_new_one(train, capsys, options):
    run = train("--steps", 1, *options)
    saved = contents(run.path / "model")
    for path in (run.path / "model").iterdir():  # so that a file that is written again shows
        path.write_text("old")
    (run.path / "model" / "notes.txt").write_text("mine")
    (run.path / "summary.json").unlink()  # the next resume only saves and evaluates
    old, names, limits = (
        contents(run.path / "model"),
        {*run.path.iterdir()},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, saved.values())) - 1, limits[1]))
    try:
        assert main(["resume", str(run.path)]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {run.path / 'model'}" in capsys.readouterr().err
    assert contents(run.path / "model") == old and {*run.path.iterdir()} == names

    assert main(["resume", str(run.path)]) == 0
    assert contents(run.path / "model") == {**saved, "notes.txt": b"mine"}


def nudge(folder):
    """Change one number of the weights, as no size, name or configuration shows."""
    (file,) = Path(folder).glob("*.safetensors")
    weights = load_file(file)
    changed = {name: weight.clone() for name, weight in weights.items()}
    changed[max(changed)].view(-1)[3] += 0.05
    save_file(changed, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("option", "more", "refusal"),
    [
        ("--model", LORA, "the base weights of --model"),
        ("--model", ["--kl-coef", 0.1], "the base weights of --model"),
        ("--teacher", [], "the base weights of --teacher"),
    ],
    ids=["adapter", "reference", "teacher"],
)
def test_replaced_frozen_weights_are_refused_and_moved_ones_are_not(
    train, tiny, tmp_path, capsys, option, more, refusal
):
    run = train(option, folder := shutil.copytree(tiny[1], tmp_path / "frozen"), "--steps", 1, *more)
    nudge(folder)
    for command in (["resume", "--steps", "2"], ["evaluate"])[: 1 + (option == "--model")]:
        assert main([*command, str(run.path)]) == 1
        assert f"{refusal} {folder} are not those that the run began with" in capsys.readouterr().err
    assert run.summary["frames"] == 32
    shutil.rmtree(folder)
    edit(run.path, **{option[2:]: tiny[1]}, dtype="bfloat16")
    assert main(["resume", str(run.path), "--steps", "2"]) == 0


@pytest.mark.parametrize("options", [[], LORA], ids=["whole", "adapter"])
def test_the_first_values_of_trained_weights_matter_only_to_a_kl_penalty(train, capsys, options):
    start = train("--steps", 1, *options).path / "model"
    run = train("--model", start, "--steps", 1)
    nudge(start)
    assert main(["resume", str(run.path), "--steps", "2"]) == 0
    edit(run.path, kl_coef=0.1)
    assert main(["resume", str(run.path), "--steps", "3"]) == 1
    assert "are not those that the run began with" in capsys.readouterr().err
