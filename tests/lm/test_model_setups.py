"""Adapters, offloading and attention kernels that a trial on a few tokens does not show."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from objectives import pack
from objectives.lm import TokenSampler, TokenScorer
from tests.lm.models import prompts, rows, scored_one_by_one, tiny_model, uneven_rows

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def test_activated_lora_acts_from_its_invocation_on_in_shared_packed_and_sampled_rows():
    config = LoraConfig(task_type="CAUSAL_LM", r=2, alora_invocation_tokens=[8, 9], init_lora_weights=False)
    model, batch = get_peft_model(tiny_model(), config), rows("34895abc", "34895de.", "..3456fg")
    scorer, expected = TokenScorer(model), scored_one_by_one(model, batch)["log_prob"][batch["token_mask"]]
    for each in (pack(batch, max_tokens=30), batch):
        assert_close(scorer(each)["log_prob"][each["token_mask"]], expected, **CLOSE)

    with pytest.raises(ValueError, match="invokes the Activated LoRA again"):
        scorer(rows("3895ab89cd"))

    with pytest.warns(UserWarning, match="which is slow"):
        sampled = TokenSampler(scorer, max_new_tokens=3)(prompts("34895", ".3895"))
    assert_close(sampled["generation_log_prob"], scored_one_by_one(model, sampled)["log_prob"], **CLOSE)


def test_a_model_whose_weights_are_offloaded_scores_and_samples():
    model = tiny_model()
    scorer = TokenScorer(cpu_offload(copy.deepcopy(model), torch.device("cpu")), value_head=True)
    assert scorer.model.get_input_embeddings().weight.is_meta
    batch = scorer(TokenSampler(scorer, max_new_tokens=3)(prompts("3456", ".789")))
    expected = scored_one_by_one(model, batch)["log_prob"]
    assert_close((batch["log_prob"], batch["generation_log_prob"]), (expected, expected), **CLOSE)


def cudnn_attention_in(layer):
    seen = []
    layer.self_attn.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    return seen


def test_cudnn_attention_is_off_in_sampling_scoring_and_a_checkpoints_second_run():
    model = tiny_model()
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    seen, scorer = cudnn_attention_in(model.model.layers[0]), TokenScorer(model)
    scorer(TokenSampler(scorer, max_new_tokens=2)(prompts("34")))["log_prob"].sum().backward()
    assert set(seen) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_torchs_own_checkpoint_wrapper_runs_a_layer_twice_with_one_kernel():
    model = tiny_model().eval()
    scorer, layers = TokenScorer(model), model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    seen = cudnn_attention_in(layers[0])
    scorer(uneven_rows())["log_prob"].sum().backward()
    assert seen == [True, True]
