"""Adapters, and the dtype of what is frozen and what is saved."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.testing import assert_close

from objectives.cli import main
from objectives.recipes.grpo import GRPOConfig
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.weights import Source
from objectives.recipes.run import load_checkpoint
from tests.lm.models import tiny_tokenizer
from tests.recipes.grpo.conftest import count_loads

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
    assert model.frozen_scorer("--model", tiny[1]).model.dtype == torch.bfloat16


@pytest.fixture
def small(tiny, tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(tiny[1], dtype=torch.bfloat16).save_pretrained(tmp_path / "small")
    tiny_tokenizer().save_pretrained(tmp_path / "small")
    return str(tmp_path / "small")


@pytest.mark.parametrize(("option", "dtype"), [("auto", torch.bfloat16), ("float32", torch.float32)])
def test_a_model_is_saved_in_its_own_dtype_and_checkpointed_in_float32(train, small, option, dtype):
    run = train("--model", small, "--dtype", option)
    assert {weight.dtype for weight in load_file(run.path / "model/model.safetensors").values()} == {dtype}
    assert hf.AutoConfig.from_pretrained(run.path / "model").dtype == dtype
    assert {weight.dtype for weight in load_checkpoint(run.path)["shared"]["policy"].values()} == {
        torch.float32
    }


def test_generation_settings_that_transformers_objects_to_are_saved_as_they_came(train, small):
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 5]}  # without do_sample
    Path(small, "generation_config.json").write_text(json.dumps(settings))
    saved = json.loads((train("--model", small).path / "model/generation_config.json").read_text())
    assert saved.items() >= settings.items() and not saved.get("do_sample")


def test_bfloat16_is_kept_by_default_where_it_is_fast(small):
    found = [Source(small).frozen_dtype("auto", torch.device(name)) for name in ("cuda", "cpu")]
    assert found == [torch.bfloat16, torch.float32]


def test_a_run_folder_without_a_dtype_keeps_float32():
    assert GRPOConfig.from_json({"recipe": "grpo"}).dtype == "float32"
