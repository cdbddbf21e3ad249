"""The scorer and the sampler against each model's own forward, on both sides of every threshold of length."""

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from objectives.lm import TokenSampler, TokenScorer, _calls, _lengths
from tests.lm.zoo import alone, laid_out, needs_transformers, sequences, zoo_model

CLOSE = {"atol": 5e-4, "rtol": 0}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 9,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 5.0, 9.0],
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 9}
PLAIN = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gpt2 gpt_neox gptj opt bloom falcon phi olmo2 cohere2
    granite starcoder2 mixtral qwen3_moe gpt_oss deepseek_v3 mamba
"""
MODELS = {kind: (kind, {}) for kind in PLAIN.split()} | {
    "longrope": ("phi3", {"original_max_position_embeddings": 9, "rope_parameters": LONGROPE}),
    "longrope with experts": (
        "phimoe",
        {"rope_parameters": {**LONGROPE, "short_mscale": 1.1, "long_mscale": 1.4}},
    ),
    "dynamic rope": (
        "llama",
        {"max_position_embeddings": 9, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "scaled queries": (
        "ministral3",
        {"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.5, **SCALED}},
    ),
    "chunks and temperature": ("llama4_text", {"no_rope_layers": [1, 0], "attn_scale": 1.0}),
    "temperature": (
        "llama4_text",
        {"no_rope_layers": [1, 0], "attn_scale": 1.0, "attention_chunk_size": 100},
    ),
    "sparse attention": ("deepseek_v32", {}),
    "local layers": ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "linear attention": ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"]}),
    "state space and attention": (
        "jamba",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
}
SINCE = {
    "longrope with experts": ("5.1", "the model fails on its own settings"),
    "sparse attention": ("5.11", "the model may be missing"),
    "dynamic rope": ("5.13", "the model keeps the frequencies of its last long call"),
}
# The thresholds are at 5, 9, 12 and 20 tokens. These cross them as sequences, or only as rows of a batch.
SHAPES = [
    [(2, 4), (2, 3), (1, 2), (1, 2)],
    [(2, 5), (2, 6), (4, 5), (1, 4)],
    [(2, 8), (7, 8), (7, 9), (2, 9)],
    [(2, 10), (8, 9), (8, 11), (3, 4)],
    [(2, 12), (10, 11), (10, 13), (2, 14)],
    [(3, 20), (15, 19), (15, 16), (4, 7)],
]


@pytest.mark.filterwarnings("ignore:.*which is slow")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_padded_packed_and_sampled_sequences_score_as_they_do_alone(name, monkeypatch):
    if name in SINCE:
        needs_transformers(*SINCE[name])
    kind, settings = MODELS[name]
    model = zoo_model(kind, **settings)
    scorer = TokenScorer(model)
    for shapes in SHAPES:
        texts = sequences(*shapes)
        expected = alone(model, texts)
        padded = laid_out(*([text] for text in texts)).exclude("position_ids")
        for batch, cost in ((padded, 64), (padded, 1), (laid_out(texts[:2], texts[2:]), 4)):
            monkeypatch.setattr(_calls, "_CPU_CALL", cost)  # a low one parts the sequences by length
            assert_close(scorer(batch)["log_prob"][batch["token_mask"]], expected, **CLOSE)

    # A token is drawn before its sequence's length is known, so the text so far is the measure.
    prompts = laid_out(*([text] for text in sequences((3, 3), (7, 7))))
    batch = TensorDict(prompt=prompts["tokens"], prompt_mask=prompts["attention_mask"], batch_size=[2])
    for row in TokenSampler(scorer, max_new_tokens=7, end_tokens=[])(batch):
        tokens, log_prob = (row[key][row["attention_mask"]] for key in ("tokens", "generation_log_prob"))
        model(input_ids=tokens[None, :1], use_cache=False)
        for drawn in range(len(tokens) - 7, len(tokens), 2):
            logits = model(input_ids=tokens[None, :drawn], use_cache=False).logits[0, -1]
            assert_close(log_prob[drawn], logits.log_softmax(0)[tokens[drawn]], **CLOSE)


def test_dynamic_scaling_is_refused_where_transformers_would_keep_its_frequencies(monkeypatch):
    monkeypatch.setattr(_lengths, "version", lambda _: "5.12.1")
    kind, settings = MODELS["dynamic rope"]
    scorer = TokenScorer(zoo_model(kind, **settings))
    short = laid_out(texts := sequences((3, 9)))
    assert_close(scorer(short)["log_prob"][short["token_mask"]], alone(scorer.model, texts), **CLOSE)
    with pytest.raises(ValueError, match=r"10 tokens.*Transformers 5\.13"):
        scorer(laid_out(sequences((3, 10))))
    prompts = TensorDict(prompt=short["tokens"], prompt_mask=short["attention_mask"], batch_size=[1])
    with pytest.raises(ValueError, match=r"10 tokens.*Transformers 5\.13"):
        TokenSampler(scorer, max_new_tokens=2)(prompts)
