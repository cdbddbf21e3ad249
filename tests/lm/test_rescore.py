import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close

from objectives import Rescore, Steps, Tokens
from objectives.lm import TokenScorer
from tests.lm.models import scored_one_by_one, tiny_model, tokens_run, uneven_rows


@pytest.mark.parametrize("into", [None, "ref_log_prob"])
@pytest.mark.parametrize("max_tokens", [1, 25, 1000])
def test_parts_of_at_most_max_tokens_give_the_scores_of_the_whole(max_tokens, into):
    model = tiny_model("soft-capped")
    expected = scored_one_by_one(model, uneven_rows())["log_prob"]
    rescore = Rescore(TokenScorer(model, share_prompts=False), into=into, max_tokens=max_tokens)
    shapes = tokens_run(model)
    batch = rescore(uneven_rows())

    assert_close(batch[into or "old_log_prob"], expected, atol=2e-4, rtol=0)
    assert set(batch.keys()) == {*uneven_rows().keys(), into or "old_log_prob"}
    assert all(rows == 1 or rows * columns <= max_tokens for rows, columns in shapes)
    assert (len(shapes) == 1) == (max_tokens == 1000)
    assert rescore(uneven_rows()[:0])[into or "old_log_prob"].shape == (0, 12)


def test_a_token_scorers_layout_is_taken_unless_one_is_named():
    layout = Tokens(token_mask="mine", old_log_prob="before")
    scorer = TokenScorer(tiny_model(), layout=layout)
    assert "before" in Rescore(scorer)(uneven_rows().rename_key_("token_mask", "mine"))
    assert Rescore(TensorDictSequential(scorer)).layout == layout
    assert Rescore(scorer, layout=Tokens()).layout == Tokens()
    assert Rescore(scorer, layout=Steps()).layout == Steps()


def test_max_tokens_must_be_a_count_of_tokens():
    actor = TensorDictModule(torch.neg, ["observation"], ["log_prob"])
    with pytest.raises(ValueError, match="max_tokens"):
        Rescore(actor, max_tokens=0)
    with pytest.raises(ValueError, match=r"max_tokens needs layout=Tokens\(\)"):
        Rescore(actor, max_tokens=8)(TensorDict(observation=torch.ones(3), batch_size=[3]))
