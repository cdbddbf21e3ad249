import copy

import pytest
import torch
from torch.testing import assert_close

from objectives import Rescore, TokenGAE, Tokens, ppo
from objectives.lm import TokenScorer
from tests.lm.models import tiny_model, tokens_run, uneven_rows


def values_one_by_one(scorer, batch):
    """The value head on what reaches the model's head, one token earlier."""
    seen, values = [], torch.zeros(batch["tokens"].shape)
    hook = scorer.model.get_output_embeddings().register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    )
    for index, row in enumerate(batch):
        columns = row["attention_mask"].nonzero()[:, 0]
        if len(columns):
            scorer.model.eval()(input_ids=row["tokens"][columns][None])
            values[index, columns[1:]] = scorer.value_head(seen[-1][0, -len(columns) : -1])[:, 0]
    hook.remove()
    return values * batch["token_mask"]


@pytest.mark.parametrize(
    "architecture",
    ["llama", "soft-capped", "dropout in the layer", "state space", "lora on the head", "hooked head"],
)
def test_the_value_is_that_of_the_text_before_each_chosen_token(architecture):
    scorer = TokenScorer(tiny_model(architecture), value_head=True, entropy=True, temperature=0.5)
    found = scorer(uneven_rows())["state_value"]
    weights, pull = [p for p in scorer.parameters() if p.requires_grad], torch.randn_like(found)
    found_gradients = torch.autograd.grad(found, weights, pull, materialize_grads=True)
    expected = values_one_by_one(scorer, uneven_rows())

    assert found.any()
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    expected_gradients = torch.autograd.grad(expected, weights, pull, materialize_grads=True)
    assert_close(found_gradients, expected_gradients, atol=1e-3, rtol=1e-3)


def test_ppo_with_the_scorer_as_its_own_critic_runs_the_model_once():
    scorer = TokenScorer(tiny_model(), value_head=True, share_prompts=False)
    batch = uneven_rows().set(("next", "reward"), torch.randn(9))
    batch = TokenGAE(scorer, gamma=1.0, lmbda=1.0)(Rescore(scorer, layout=Tokens())(batch))
    returns = batch["next", "reward"][:, None] * batch["token_mask"]
    assert_close(batch["advantage"], returns - values_one_by_one(scorer, batch), atol=1e-4, rtol=0)

    calls = tokens_run(scorer.model)
    out = ppo(scorer, scorer, layout=Tokens())(batch)
    assert len(calls) == 1
    apart = ppo(scorer, copy.deepcopy(scorer), layout=Tokens())(batch)
    assert_close(out["total"], apart["total"])
    out["total"].backward()
    assert scorer.value_head.weight.grad.any()


def test_the_value_head_is_saved_and_stays_in_full_precision():
    scorer = TokenScorer(tiny_model().bfloat16(), value_head=True)
    assert scorer.state_dict()["value_head.weight"].dtype == torch.float32
    assert scorer(uneven_rows())["state_value"].dtype == torch.float32
    assert all(key.startswith("model.") for key in TokenScorer(scorer.model).state_dict())
