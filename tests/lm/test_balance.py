import pytest
import torch
from torch.testing import assert_close

from objectives import Objective, Tokens, accumulate
from objectives.lm import BalanceTerm, TokenScorer
from tests.lm.models import tokens_run
from tests.lm.zoo import alone, laid_out, needs_transformers, sequences, zoo_model

SHAPES = ((3, 9), (3, 5), (4, 12), (1, 2))


def own_losses(model, texts):
    return torch.stack([model(tokens[None], output_router_logits=True).aux_loss for tokens, _ in texts])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "olmoe", "granitemoe"])
def test_each_chosen_token_gets_the_models_own_balance_loss_of_its_sequence(kind, packed):
    if kind == "granitemoe":
        needs_transformers("5.18", "the model gives no router logits")
    model, texts = zoo_model(kind), sequences(*SHAPES)
    batch = laid_out(texts[:2], texts[2:]) if packed else laid_out(*([text] for text in texts))
    found = TokenScorer(model, balance_loss=True)(batch)["balance_loss"][batch["token_mask"]]
    expected = own_losses(model, texts).repeat_interleave(torch.tensor([6, 2, 8, 1]))
    assert_close(found, expected)
    weights, pull = list(model.parameters()), torch.randn_like(found)
    gradients = [torch.autograd.grad(x, weights, pull, materialize_grads=True) for x in (found, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("micro_batch_size", [1, 3, 4])
def test_the_term_is_the_mean_of_the_sequences_losses_however_the_batch_is_split(micro_batch_size):
    model, texts = zoo_model("mixtral", output_router_logits=True), sequences(*SHAPES)
    scorer = TokenScorer(model, balance_loss=True)
    loss = Objective(scorer, terms=[BalanceTerm(0.5)], layout=Tokens(), reduction="sequence_mean")
    out = accumulate(loss, laid_out(*([text] for text in texts)), micro_batch_size=micro_batch_size)
    expected, router = 0.5 * own_losses(model, texts).mean(), model.model.layers[0].mlp.gate.weight
    assert_close(out["loss_balance"], expected)
    assert_close(router.grad, torch.autograd.grad(expected, router)[0])


def test_router_logits_in_the_configuration_cost_no_fast_path():
    model, texts = zoo_model("mixtral", output_router_logits=True), sequences((3, 9), (3, 5))
    scorer, batch = TokenScorer(model), laid_out(texts[:1], texts[1:])
    expected, shapes = alone(model, texts), tokens_run(model)
    assert_close(scorer(batch)["log_prob"][batch["token_mask"]], expected, atol=1e-4, rtol=0)
    assert shapes == [(1, 2), (2, 6)]


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_a_model_without_a_balance_loss_is_refused(kind):
    with pytest.raises(ValueError, match="balance_loss=True needs a mixture of experts"):
        TokenScorer(zoo_model(kind), balance_loss=True)
