import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from objectives import Rescore, TokenGAE, Tokens, pack, ppo
from objectives.lm import TokenCritic, TokenScorer
from tests.lm.models import tiny_model, uneven_rows

SEQUENCE, TOKEN = hf.AutoModelForSequenceClassification, hf.AutoModelForTokenClassification


def classifier(kind=SEQUENCE, architecture="llama", **settings):
    config = tiny_model(architecture).config
    config.update({"num_labels": 1, "pad_token_id": None, "initializer_range": 0.3, **settings})
    return kind.from_config(config).train()


def score_of_each_beginning(model, batch):
    values = torch.zeros(batch["tokens"].shape)
    for row, column in batch["token_mask"].nonzero().tolist():
        before = batch["tokens"][row, :column][batch["attention_mask"][row, :column]]
        values[row, column] = model.eval()(input_ids=before[None]).logits.flatten()[-1]
    return values


@pytest.mark.parametrize(
    "build",
    [
        classifier,
        lambda: classifier(TOKEN),
        lambda: classifier(TOKEN, "absolute positions"),
        lambda: get_peft_model(classifier(), LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)),
    ],
    ids=["sequences", "tokens", "absolute positions", "lora"],
)
def test_the_value_is_the_models_score_of_the_text_before_each_chosen_token(build):
    model, batch = build(), uneven_rows()
    critic = TokenCritic(model)
    packed, found = critic(pack(batch, max_tokens=100)), critic(batch)["state_value"]
    expected = score_of_each_beginning(model, batch)
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert_close(
        packed["state_value"][packed["token_mask"]], expected[batch["token_mask"]], atol=1e-4, rtol=0
    )
    weights, pull = [p for p in model.parameters() if p.requires_grad], torch.randn_like(found)
    assert_close(
        *(torch.autograd.grad(each, weights, pull) for each in (found, expected)), atol=1e-3, rtol=1e-3
    )


def test_ppo_trains_it_beside_a_policy():
    scorer, critic = TokenScorer(tiny_model()), TokenCritic(classifier())
    batch = uneven_rows().set(("next", "reward"), torch.randn(9))
    batch = TokenGAE(critic, gamma=1.0, lmbda=1.0)(Rescore(scorer)(batch))
    ppo(scorer, critic, layout=Tokens())(batch)["total"].backward()
    assert critic.model.score.weight.grad.any()


@pytest.mark.parametrize(
    "build",
    [
        tiny_model,
        lambda: classifier(num_labels=2),
        lambda: classifier(SEQUENCE, "offset positions", is_decoder=False, pad_token_id=0),
        lambda: classifier(TOKEN, "offset positions", is_decoder=False, pad_token_id=0),
        lambda: "a name",
    ],
    ids=["language model", "two labels", "pooled encoder", "encoder", "text"],
)
def test_a_model_without_a_causal_score_is_refused(build):
    with pytest.raises(ValueError, match="num_labels=1"):
        TokenCritic(build())
