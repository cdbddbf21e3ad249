import pytest
import torch
from torch.testing import assert_close

from objectives import Rescore, accumulate, grpo, pack
from objectives.functional import token_scores
from objectives.lm import TokenScorer
from tests.lm.models import log_softmax_one_by_one, tiny_model, uneven_rows


def with_kept_tokens():
    """Up to four ids a position, the token among them. Row 1 has none, as from a sampler that cut nothing."""
    batch = uneven_rows()
    others = torch.randint(-20, 23, (*batch["tokens"].shape, 3)).clamp(min=-1)
    batch["sampling_ids"] = torch.cat([others[..., :1], batch["tokens"][..., None], others[..., 1:]], 2)
    batch["sampling_ids"][1] = -1
    return batch


@pytest.mark.parametrize("architecture", ["llama", "soft-capped", "hooked head"])
def test_the_softmax_is_over_the_tokens_that_the_sampler_kept(architecture, monkeypatch):
    monkeypatch.setattr(token_scores, "_CPU_LOGITS", 100)
    model, batch = tiny_model(architecture), with_kept_tokens()
    found = TokenScorer(model, temperature=0.7, entropy=True)(batch)
    whole, expected = log_softmax_one_by_one(model, batch, 0.7), []
    for row, column in batch["token_mask"].nonzero().tolist():
        kept = sorted(set(batch["sampling_ids"][row, column].tolist()) - {-1}) or list(range(23))
        log_probs = whole[row, column, kept].log_softmax(0)
        entropy = -(log_probs.exp() * log_probs).sum()
        expected.append(torch.stack([log_probs[kept.index(batch["tokens"][row, column])], entropy]))
    both = torch.stack([found["log_prob"], found["entropy"]], 2)[batch["token_mask"]], torch.stack(expected)
    assert_close(*both, atol=2e-4, rtol=0)
    assert_close(
        *(torch.autograd.grad(each.sum(), list(model.parameters())) for each in both), atol=2e-3, rtol=2e-3
    )


def test_they_replace_top_k_and_reach_the_scorer_in_packed_rows_and_micro_batches():
    model, batch = tiny_model(), with_kept_tokens()[2:]
    batch = Rescore(TokenScorer(model))(batch).set("advantage", torch.ones(7))
    loss = grpo(TokenScorer(model, top_k=1), clip=1e-3)
    for each in (batch, pack(batch, max_tokens=16)):
        assert accumulate(loss, each.select(*loss.in_keys, strict=False), max_tokens=16)["clip_fraction"] == 0


def test_shifted_ids_and_ids_outside_the_vocabulary_are_refused():
    scorer, batch = TokenScorer(tiny_model()), with_kept_tokens()
    with pytest.raises(ValueError, match='not among its "sampling_ids"'):
        scorer(batch.copy().set("sampling_ids", batch["sampling_ids"].roll(1, 1)))
    with pytest.raises(ValueError, match='In "sampling_ids": Token id -2'):
        scorer(batch.copy().set("sampling_ids", batch["sampling_ids"].where(batch["sampling_ids"] >= 0, -2)))
