"""A language model that needs no download, with random weights and a word per token."""

from collections.abc import Iterable

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

SHAPES = {"135M": (49_152, 576, 1536, 30), "tiny": (256, 36, 32, 2)}  # words, two widths and layers


def save_random_model(folder: str, texts: Iterable[str], shape: str) -> str:
    """Its tokenizer knows the words of `texts`. Its answers hardly ever end by themselves."""
    vocab_size, hidden_size, intermediate_size, layers = SHAPES[shape]
    words = [
        "<unk>",
        "<end>",
        *(word for text in texts for word in text.split()),
        *map(str, range(vocab_size)),
    ]
    vocabulary = dict(zip(dict.fromkeys(words), range(vocab_size), strict=False))
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        pad_token="<end>",
        chat_template="0 " * 30 + "{% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(folder)
    config = hf.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        eos_token_id=1,
        pad_token_id=1,
    )
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
