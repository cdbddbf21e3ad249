"""Rows that hold several sequences, and other ways in which users store their tokens."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.testing import assert_close

from objectives import DistillTerm, Objective, Rescore, TokenGAE, Tokens, accumulate, gspo, pack, pad, ppo
from objectives.lm import TokenScorer
from tests.lm.models import (
    ARCHITECTURES,
    rows,
    scored_one_by_one,
    tiny_model,
    tokens_run,
    uneven_rows,
)
from tests.lm.zoo import alone, laid_out, sequences

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def chosen_log_probs(scorer, batch):
    return scorer(batch)["log_prob"][batch["token_mask"]]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_scores_and_gradients_equal_those_of_each_sequence_alone(architecture):
    model, texts = tiny_model(architecture), sequences((4, 9), (2, 5), (5, 12), (3, 3), (1, 2), (4, 6))
    found = chosen_log_probs(TokenScorer(model), laid_out(texts[:3], texts[3:]))
    weights, pull = [p for p in model.parameters() if p.requires_grad], torch.randn_like(found)
    found_gradients = torch.autograd.grad(found, weights, pull)
    expected = alone(model.eval(), texts)
    assert_close(found, expected, **CLOSE)
    assert_close(found_gradients, torch.autograd.grad(expected, weights, pull), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("architecture", "calls"),
    [
        ("llama", [(1, 46)]),
        ("state space", [(4, 4), (1, 39)]),
        ("convolution and attention", [(4, 4), (1, 39)]),
    ],
)
def test_a_model_runs_packed_rows_only_if_it_keeps_them_apart(architecture, calls, dtype):
    scorer = TokenScorer(tiny_model(architecture).to(dtype))
    shapes = tokens_run(scorer.model)
    scorer(laid_out(sequences((4, 40), (2, 5), *[(1, 2)] * 3)))
    assert shapes == calls


def test_a_faint_leak_between_sequences_is_seen():
    model, texts = tiny_model().double(), sequences((4, 9), (2, 5))
    model.model.norm.register_forward_hook(lambda module, args, hidden: hidden + 1e-6 * hidden.cumsum(1))
    found = chosen_log_probs(TokenScorer(model, share_prompts=False), laid_out(texts))
    assert_close(found, alone(model.eval(), texts), atol=1e-10, rtol=0)


def test_another_attention_kernel_than_the_one_tried_gets_no_packed_rows():
    scorer = TokenScorer(tiny_model(), share_prompts=False)
    scorer.model.set_attn_implementation("eager")
    shapes = tokens_run(scorer.model)
    scorer(laid_out(sequences((4, 9), (2, 5))))
    assert shapes == [(2, 8)]


@pytest.mark.parametrize("on_padding", [0, 1])
def test_ordinary_position_ids_of_padded_rows_change_nothing(on_padding):
    model, batch = tiny_model("absolute positions"), uneven_rows()
    real = batch["attention_mask"]
    batch["position_ids"] = (real.cumsum(1) - 1).masked_fill(~real, on_padding)
    assert_close(TokenScorer(model)(batch)["log_prob"], scored_one_by_one(model, batch)["log_prob"], **CLOSE)


def test_a_packed_batch_needs_no_attention_mask():
    model, texts = tiny_model(), sequences((4, 9), (2, 5), (3, 6))
    batch = laid_out(texts[:2], texts[2:]).exclude("attention_mask")
    assert_close(chosen_log_probs(TokenScorer(model), batch), alone(model.eval(), texts), **CLOSE)
    with pytest.raises(KeyError, match='"attention_mask" is not in the batch'):
        TokenScorer(model)(batch.exclude("position_ids"))


def test_a_chosen_first_token_of_a_packed_sequence_is_refused():
    with pytest.raises(ValueError, match=r"row 0, position 4, .* a sequence's first token"):
        TokenScorer(tiny_model())(laid_out(sequences((2, 4), (0, 3))))


def test_position_ids_follow_the_layout():
    model, batch = tiny_model(), laid_out(sequences((4, 9), (2, 5)))
    as_one = TokenScorer(model, layout=Tokens(position_ids=None))(batch)["log_prob"]
    assert_close(as_one, scored_one_by_one(model, batch)["log_prob"], **CLOSE)
    with pytest.raises(KeyError, match='"at" is not in the batch'):
        TokenScorer(model, layout=Tokens(position_ids="at"))(batch)


@pytest.mark.parametrize("architecture", ["llama", "absolute positions", "convolution and attention"])
def test_a_loss_on_the_scorer_is_the_same_packed_and_padded(architecture):
    scorer = TokenScorer(tiny_model(architecture).double(), value_head=True, entropy=True)
    teacher = TokenScorer(tiny_model().double(), teacher_top_k=4)
    batch = Rescore(teacher)(teacher(uneven_rows())).set(("next", "reward"), torch.randn(9).double())
    batch = TokenGAE(scorer, gamma=0.9, lmbda=0.8)(batch)
    packed = pack(batch, max_tokens=24)
    assert len(packed) < 4

    def result(loss, batch):
        scorer.zero_grad()
        out = accumulate(loss, batch.select(*loss.in_keys, strict=False), micro_batch_size=2)
        return out.to_dict(), [weight.grad for weight in scorer.model.parameters()]

    for loss in (
        gspo(scorer),
        ppo(scorer, scorer, entropy_coef=0.1, layout=Tokens()),
        Objective(scorer, terms=[DistillTerm()], layout=Tokens()),
    ):
        assert_close(result(loss, packed), result(loss, batch), atol=1e-10, rtol=0)


def jagged(batch):
    entries = {key: [row[key][row["attention_mask"]] for row in batch] for key in batch.sorted_keys}
    return TensorDict(
        {k: torch.nested.nested_tensor(v, layout=torch.jagged) for k, v in entries.items()}, [2]
    )


def lazy(batch):
    return lazy_stack([row.apply(lambda x, row=row: x[row["attention_mask"]]) for row in batch])


@pytest.mark.parametrize("ragged", [jagged, lazy])
def test_ragged_rows_are_refused_with_a_call_that_converts_them(ragged):
    scorer, padded = TokenScorer(tiny_model()), rows("345ab", "67c..")
    batch = ragged(padded)
    with pytest.raises(ValueError, match=r'"tokens" has rows of different lengths.* objectives.pad'):
        scorer(batch)
    assert_close(scorer(pad(batch))["log_prob"], scorer(padded)["log_prob"])


def test_a_scorer_scores_the_tokens_that_the_loss_chooses_and_must_share_its_positions():
    model, batch = tiny_model(), laid_out(sequences((2, 6), (3, 5)))
    batch["all_turns"], batch["token_mask"] = (
        batch["token_mask"],
        batch["token_mask"] & (torch.arange(11) > 6),
    )
    found = gspo(TokenScorer(model), layout=Tokens(token_mask="all_turns")).decisions(batch).log_prob
    assert_close(found, TokenScorer(model, layout=Tokens(token_mask="all_turns"))(batch.copy())["log_prob"])
    other = TokenScorer(model, layout=Tokens(position_ids="places"))
    with pytest.raises(ValueError, match="Give both the same layout"):
        gspo(other)(batch.set("advantage", torch.ones(1)))
