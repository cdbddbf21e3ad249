"""The entries of top-k distillation: a teacher's likeliest tokens, and the student's log-probs of them."""

import pytest
import torch
from torch.testing import assert_close

from objectives import grpo
from objectives.functional import token_scores
from objectives.lm import TokenScorer
from tests.lm.models import log_softmax_one_by_one, rows, tiny_model, uneven_rows
from tests.lm.watch import LargestTensor, saved_for_backward

HEADS = ["llama", "head with a bias", "soft-capped", "scaled", "lora on the head"]


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch):
    monkeypatch.setattr(token_scores, "_CPU_LOGITS", 1)
    monkeypatch.setattr(token_scores, "_NARROWEST_SLICE", 4)


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("architecture", HEADS)
def test_a_teacher_writes_its_likeliest_tokens_under_the_full_softmax(architecture, top_k):
    model = tiny_model(architecture)
    teacher = TokenScorer(model, temperature=0.7, top_k=top_k, teacher_top_k=5)
    batch = teacher(teacher(uneven_rows()))
    chosen = batch["token_mask"]
    expected = log_softmax_one_by_one(model, batch, temperature=0.7)[chosen].topk(5)

    assert torch.equal(batch["teacher_topk_ids"][chosen], expected.indices)
    assert_close(batch["teacher_topk_log_prob"][chosen], expected.values, atol=2e-4, rtol=2e-4)
    assert not batch["teacher_topk_log_prob"][~chosen].any()
    assert not any(batch[key].requires_grad for key in teacher.out_keys)


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("architecture", [*HEADS, "hooked head"])
def test_a_student_writes_live_log_probs_at_the_teachers_tokens(architecture, top_k):
    model, batch = tiny_model(architecture), uneven_rows()
    chosen, ids = batch["token_mask"][..., None], torch.randint(23, (*batch["tokens"].shape, 4))
    batch["teacher_topk_ids"] = ids.masked_fill(~chosen, -100)
    found = TokenScorer(model, temperature=0.7, top_k=top_k)(batch)["topk_log_prob"]
    weights, pull = [p for p in model.parameters() if p.requires_grad], torch.randn_like(found)
    found_gradients = torch.autograd.grad(found, weights, pull)
    expected = log_softmax_one_by_one(model, batch, temperature=0.7).gather(2, ids) * chosen

    assert_close(found, expected, atol=2e-4, rtol=2e-4)
    assert_close(found_gradients, torch.autograd.grad(expected, weights, pull), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}])
@pytest.mark.parametrize("architecture", HEADS)
def test_the_logits_of_the_batch_are_never_held(architecture, settings):
    model, batch = tiny_model(architecture, vocab_size=4000), rows(*["3" + "abcdefghij" * 2] * 8)
    teacher, student = TokenScorer(model, teacher_top_k=3, **settings), TokenScorer(model, **settings)
    token_scores._NARROWEST_SLICE = 256
    with LargestTensor() as largest, saved_for_backward() as saved:
        student(teacher(batch))["topk_log_prob"].sum().backward()
    logits = 160 * 4000
    assert 0 < largest.size < logits / 5
    assert 0 < sum(saved.values()) < logits / 2


def test_a_loss_asks_for_the_teachers_tokens_and_does_without():
    scorer = TokenScorer(tiny_model())
    assert "teacher_topk_ids" in grpo(scorer).in_keys and "topk_log_prob" in scorer.optional_out_keys
    assert scorer.in_keys == ["tokens", "attention_mask", "token_mask"]  # programs select these strictly
    assert "topk_log_prob" not in scorer(uneven_rows())


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.ones(1, 3, 2).long(), r'"teacher_topk_ids" must hold .* \[1, 4\], but .* \[1, 3, 2\]'),
        (torch.ones(1, 4, 2), "integer token ids"),
        (torch.full((1, 4, 2), 23), '"teacher_topk_ids": Token id 23 is outside'),
    ],
)
def test_bad_ids_are_refused_by_name(ids, message):
    with pytest.raises(ValueError, match=message):
        TokenScorer(tiny_model())(rows("34ab").set("teacher_topk_ids", ids))
