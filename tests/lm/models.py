"""Tiny random models, and a slow, plain way to score tokens with them."""

import torch
import transformers as hf
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tensordict import TensorDict
from tokenizers import Tokenizer, decoders, models

VOCABULARY, END = 23, 2
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": END, "pad_token_id": END}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {**_SIZES, "intermediate_size": 24, "num_key_value_heads": 1}

_CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_COMMON, **_LLAMA, attention_dropout=0.5, tie_word_embeddings=True),
    "absolute positions": lambda: hf.GPT2Config(**_COMMON, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0.5),
    "dropout in the layer": lambda: hf.OPTConfig(
        **_COMMON, **_SIZES, ffn_dim=24, word_embed_proj_dim=8, dropout=0.5
    ),
    "head with a bias": lambda: hf.PhiConfig(**_COMMON, **_LLAMA),
    "soft-capped": lambda: hf.Gemma2Config(
        **_COMMON, **_LLAMA, head_dim=8, final_logit_softcapping=2.0, sliding_window=3
    ),
    "scaled": lambda: hf.CohereConfig(**_COMMON, **_LLAMA, logit_scale=0.3),
    "sliding window": lambda: hf.MistralConfig(**_COMMON, **_LLAMA, sliding_window=3),
    "alibi": lambda: hf.BloomConfig(**_COMMON, hidden_size=16, n_layer=2, n_head=2),
    "offset positions": lambda: hf.RobertaConfig(
        **{**_COMMON, "pad_token_id": 0}, **_SIZES, intermediate_size=24, is_decoder=True
    ),
    "state space": lambda: hf.MambaConfig(**_COMMON, hidden_size=16, num_hidden_layers=2, state_size=4),
    "convolution and attention": lambda: hf.Lfm2Config(
        **_COMMON, **_LLAMA, layer_types=["conv", "full_attention"]
    ),
}
_ADAPTERS = {
    "lora": lambda: LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.5),
    "lora on the head": lambda: LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "lm_head"]),
    "prompt tuning": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
ARCHITECTURES = [*_CONFIGS, *_ADAPTERS]


def tiny_model(name="llama", **settings):
    """In training mode, with weights large enough for a wrong position or mask to show."""
    config = _CONFIGS.get(name, _CONFIGS["sliding window"])()
    config.update(settings)
    model = hf.AutoModelForCausalLM.from_config(config)
    if name == "hooked head":
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.roll(1, -1))
    if name in _ADAPTERS:
        model = get_peft_model(model, _ADAPTERS[name]())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.train()


def tiny_tokenizer(**options):
    """A token for each digit and a few other characters. The end token doubles as padding."""
    symbols = ["<unk>", "<s>", "</s>", *"0123456789+= ?.<>abc"]
    characters = Tokenizer(models.BPE({s: index for index, s in enumerate(symbols)}, [], unk_token="<unk>"))
    characters.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=characters, **{**special, **options})


def rows(*pictures, padding=END):
    """A batch from pictures: '.' is padding, a digit a given token, a letter a chosen token."""
    ids = [[padding if c == "." else int(c, 36) for c in picture] for picture in pictures]
    return TensorDict(
        tokens=torch.tensor(ids),
        attention_mask=torch.tensor([[c != "." for c in picture] for picture in pictures]),
        token_mask=torch.tensor([[c.isalpha() for c in picture] for picture in pictures]),
        batch_size=[len(pictures)],
    )


def uneven_rows():
    """Shared prompts of unequal length in mixed order, padding on any side, a tool's reply, empty rows."""
    return rows(
        "..3456abc...",
        "789345de....",
        "3456f.......",
        "....3456ga45",
        "789345hi56jk",
        ".....5lm....",
        "34..56b.cd..",
        "345.........",
        "............",
    )


def prompts(*pictures):
    batch = rows(*pictures)
    return TensorDict(prompt=batch["tokens"], prompt_mask=batch["attention_mask"], batch_size=batch.shape)


def log_softmax_one_by_one(model, batch, temperature=1.0):
    """Each row alone and unpadded, through the model's own logits. Leaves the model in eval mode."""
    model.eval()
    dtype = torch.promote_types(model.dtype, torch.float32)
    log_probs = torch.zeros(*batch["tokens"].shape, model.config.get_text_config().vocab_size, dtype=dtype)
    for index, row in enumerate(batch):
        columns = row["attention_mask"].nonzero()[:, 0]
        if len(columns) > 1:
            tokens = row["tokens"][columns]
            logits = model(input_ids=tokens[None], use_cache=False).logits[0, -len(tokens) : -1]
            log_probs[index, columns[1:]] = (logits.to(dtype) / temperature).log_softmax(1)
    return log_probs


def scored_one_by_one(model, batch, temperature=1.0):
    log_probs, chosen = log_softmax_one_by_one(model, batch, temperature), batch["token_mask"]
    log_prob = log_probs.gather(2, (batch["tokens"] * chosen)[..., None])[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(2)
    return TensorDict(log_prob=log_prob * chosen, entropy=entropy * chosen, batch_size=batch.shape)


def tokens_run(model):
    """A list that gets the shape of the input of each of the model's calls."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append(tuple(args[0].shape))
    )
    return shapes
