"""Entries that a model's forward takes beside the text."""

import pytest
import torch
import transformers as hf
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from objectives import Rescore, Tokens, accumulate, grpo
from objectives.lm import TokenSampler, TokenScorer
from tests.lm.models import prompts, rows, tiny_model

IMAGE, START = 22, 21
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 23, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
CONFIGS = {
    "llava": lambda: hf.LlavaConfig(
        text_config=hf.LlamaConfig(**TEXT),
        vision_config=hf.CLIPVisionConfig(**VISION),
        image_token_index=IMAGE,
    ),
    "gemma3": lambda: hf.Gemma3Config(
        text_config={**TEXT, "head_dim": 8},
        vision_config=VISION,
        image_token_index=IMAGE,
        mm_tokens_per_image=4,
    ),
    "qwen2_vl": lambda: hf.Qwen2VLConfig(
        text_config={**TEXT, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE,
        vision_start_token_id=START,
    ),
}


def vision_model(name):
    model = hf.AutoModelForImageTextToText.from_config(CONFIGS[name]())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def processed(name, images, text, answer):
    """What a processor returns for one chat, and how many of the last tokens are chosen."""
    ids = torch.tensor([[3, *([START] + [IMAGE] * 4 + [4]) * images, *range(5, 5 + text + answer)]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(images, 3, 8, 8)}
    if name == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    if name == "qwen2_vl":
        inputs["pixel_values"] = torch.randn(images * 16, 24)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]]).repeat(images, 1)
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    return inputs, answer


def dense(parts):
    return torch.cat(parts) if len(parts[0]) == 1 else torch.stack(parts)


def collated(examples, join, side):
    texts = [inputs["input_ids"][0] for inputs, _ in examples]
    per_token = {
        "tokens": texts,
        "attention_mask": [ids > 0 for ids in texts],
        "token_mask": [
            torch.arange(len(ids)) >= len(ids) - n for ids, (_, n) in zip(texts, examples, strict=True)
        ],
    }
    batch = TensorDict(batch_size=[len(examples)])
    for key in examples[0][0].keys() - {"input_ids"}:
        parts = [inputs[key] for inputs, _ in examples]
        if "token_type" in key:
            per_token[key] = [part[0] for part in parts]
        else:
            batch[key] = join(parts)
    return batch.update(
        {key: pad_sequence(parts, True, padding_side=side) for key, parts in per_token.items()}
    )


def own_forward(model, examples):
    found = []
    for inputs, answer in examples:
        logits = model(**{key: value for key, value in inputs.items() if len(value)}).logits[0]
        found.append(logits[-answer - 1 : -1].log_softmax(1).gather(1, inputs["input_ids"].T[-answer:])[:, 0])
    return torch.cat(found)


@pytest.mark.parametrize(
    ("images", "join", "side"),
    [
        ((1, 1, 1), dense, "left"),
        ((2, 0, 1), lambda parts: NonTensorStack(*parts), "right"),
        ((2, 0, 1), lambda parts: torch.nested.nested_tensor(parts, layout=torch.jagged), "left"),
    ],
    ids=["one each", "a list", "nested"],
)
@pytest.mark.parametrize("name", CONFIGS)
def test_images_reach_the_model(name, images, join, side):
    model = vision_model(name)
    examples = [processed(name, *sizes) for sizes in zip(images, (2, 2, 6), (3, 1, 2), strict=True)]
    batch = TokenScorer(model)(collated(examples, join, side))
    assert_close(batch["log_prob"][batch["token_mask"]], own_forward(model, examples), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("images", "join"), [((1, 1, 1), dense), ((2, 0, 1), lambda parts: NonTensorStack(*parts))]
)
@pytest.mark.parametrize("name", ["gemma3", "qwen2_vl"])
def test_images_stay_with_their_rows_through_the_loss_and_its_parts(name, images, join):
    model = vision_model(name)
    examples = [processed(name, *sizes) for sizes in zip(images, (2, 2, 6), (3, 1, 2), strict=True)]
    scorer, batch = TokenScorer(model), collated(examples, join, "left")
    loss = grpo(scorer, reduction="mean")
    batch = Rescore(scorer, layout=Tokens())(batch).set("advantage", torch.ones(3))
    accumulate(loss, batch.select(*loss.in_keys, strict=False), micro_batch_size=2)
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    expected = torch.autograd.grad(-own_forward(model, examples).mean(), weights)
    assert_close([weight.grad for weight in weights], list(expected), atol=1e-3, rtol=1e-3)
    assert loss(batch.filter_non_tensor_data()[:0])["total"] == 0


def test_a_lazy_stack_may_hold_unequal_numbers_of_images():
    model, examples = vision_model("llava"), [processed("llava", 2, 1, 2), processed("llava", 1, 3, 3)]
    batch = collated(examples, lambda parts: torch.zeros(2), "left")
    batch = lazy_stack(
        [row.set("pixel_values", e[0]["pixel_values"]) for row, e in zip(batch, examples, strict=True)]
    )
    found = TokenScorer(model)(batch)["log_prob"][batch["token_mask"]]
    assert_close(found, own_forward(model, examples), atol=2e-4, rtol=0)


def test_an_entry_per_token_follows_its_token_in_packed_rows():
    model, batch = tiny_model("absolute positions").eval(), rows("34ab56c")
    batch["position_ids"], batch["token_type_ids"] = (
        torch.tensor([[0, 1, 2, 3, 0, 1, 2]]),
        batch["tokens"] % 3,
    )
    logits = model(batch["tokens"][:, 4:], token_type_ids=batch["token_type_ids"][:, 4:]).logits
    assert_close(TokenScorer(model)(batch)["log_prob"][0, -1], logits[0, 1].log_softmax(0)[12])


def test_images_that_would_be_lost_or_mixed_up_are_refused_by_name():
    scorer, image = TokenScorer(vision_model("llava")), torch.randn(1, 3, 8, 8)
    packed = rows("34a56b").update(
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "pixel_values": image}
    )
    with pytest.raises(ValueError, match='"pixel_values" has one value per row, but a row holds several'):
        scorer(packed)
    with pytest.raises(ValueError, match='"pixel_values", but a row holds a str'):
        scorer(rows("34a").set_non_tensor("pixel_values", "cat.png"))
    with pytest.raises(ValueError, match=r'"pixel_values", .* TokenSampler reads only text'):
        TokenSampler(scorer, max_new_tokens=1)(prompts("34").set("pixel_values", image))
