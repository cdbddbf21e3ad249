"""Tiny random models of any type that Transformers has, with each threshold of length at a few tokens."""

import copy
import inspect

import pytest
import torch
import transformers as hf
from packaging.version import Version
from tensordict import TensorDict

VOCABULARY = 23
_BY_VALUE = {
    0: "first_k_dense_replace num_kv_shared_layers",
    1: "bos_token_id num_key_value_heads n_group topk_group n_groups mamba_n_groups n_shared_experts",
    2: "eos_token_id num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head"
    " n_heads attention_heads decoder_attention_heads num_experts_per_tok moe_k num_heads"
    " linear_num_key_heads linear_num_value_heads sliding_window_pattern",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts state_size mamba_d_state rotary_dim"
    " mamba_n_heads chunk_size mamba_chunk_size",
    8: "head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim mamba_d_head"
    " linear_key_head_dim linear_value_head_dim",
    16: "hidden_size n_embd d_model word_embed_proj_dim embedding_size index_head_dim",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    24: "intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size"
    " ffn_dim decoder_ffn_dim",
    32: "index_n_heads",  # With few, the scores by which sparse attention picks its keys are often tied.
    # The thresholds.
    5: "sliding_window window_size sliding_window_size attention_window_size",
    9: "attention_chunk_size keep_window_size index_topk",
    12: "floor_scale log_scaling_n_floor",
    20: "max_position_embeddings n_positions max_seq_len",
}
_SMALL = {name: value for value, names in _BY_VALUE.items() for name in names.split()}


def needs_transformers(version, why):
    """Skip where the model's own forward, which is the measure, is missing or wrong."""
    if Version(hf.__version__) < Version(version):
        pytest.skip(f"before Transformers {version}, {why}")


def zoo_model(kind, **settings):
    """In float32, with weights large enough for a wrong position or mask to show."""
    config = hf.CONFIG_MAPPING[kind]
    known = inspect.signature(config.__init__).parameters
    small = {name: value for name, value in _SMALL.items() if name in known}
    small["pad_token_id"] = 0  # Phi reads it, but in Transformers 5.0 does not declare it
    if "kv_lora_rank" in known:
        small["num_key_value_heads"] = 2
    model = hf.AutoModelForCausalLM.from_config(config(**{**small, **copy.deepcopy(settings)}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def sequences(*shapes):
    """For each (prompt length, whole length): random tokens and which are chosen. Like prompts are equal."""
    prompts = torch.randint(3, VOCABULARY, (100, 100))
    return [
        (
            torch.cat([prompts[prompt, :prompt], torch.randint(3, VOCABULARY, (length - prompt,))]),
            torch.arange(length) >= prompt,
        )
        for prompt, length in shapes
    ]


def laid_out(*rows):
    """A batch with each list of sequences in a row, padded on the right."""
    columns = [
        {
            "tokens": torch.cat([tokens for tokens, _ in row]),
            "token_mask": torch.cat([chosen for _, chosen in row]),
            "attention_mask": torch.cat([torch.ones_like(chosen) for _, chosen in row]),
            "position_ids": torch.cat([torch.arange(len(tokens)) for tokens, _ in row]),
        }
        for row in rows
    ]
    pad = torch.nn.utils.rnn.pad_sequence
    return TensorDict({key: pad([row[key] for row in columns], True) for key in columns[0]}, [len(rows)])


def alone(model, sequences):
    """The chosen tokens' log-probs, as a flat list, from the model's own forward on each sequence."""
    found = []
    for tokens, chosen in sequences:
        if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
            model(input_ids=tokens[None, :1], use_cache=False)  # it remembers its longest call until then
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, -len(tokens) : -1]
        found.append(logits.log_softmax(1).gather(1, tokens[1:, None])[chosen[1:], 0])
    return torch.cat(found)
