"""An assignment to a scorer or a sampler takes effect, or is refused."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from objectives import Tokens
from objectives.lm import TokenSampler, TokenScorer
from tests.lm.models import prompts, scored_one_by_one, tiny_model, tokens_run, uneven_rows


@pytest.fixture
def sampler():
    return TokenSampler(TokenScorer(tiny_model()), max_new_tokens=2)


def test_an_unknown_name_is_refused(sampler):
    with pytest.raises(AttributeError, match="Did you mean temperature"):
        sampler.scorer.temprature = 0.5
    with pytest.raises(AttributeError, match="TokenSampler has no setting 'temperature'"):
        sampler.temperature = 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 0),
        ("top_k", 2.5),
        ("top_p", 1.5),
        ("teacher_top_k", 0),
        ("layout", None),
        ("model", "x"),
    ],
)
def test_the_scorer_holds_a_value_to_its_range(sampler, name, value):
    before = getattr(sampler.scorer, name)
    with pytest.raises(ValueError, match=name):
        setattr(sampler.scorer, name, value)
    assert getattr(sampler.scorer, name) is before


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_new_tokens", 0), ("end_tokens", "\n"), ("stop", [""]), ("stop", "a"), ("generator", 1)],
)
def test_the_sampler_holds_a_value_to_its_range(sampler, name, value):
    with pytest.raises(ValueError, match=name):
        setattr(sampler, name, value)


def test_assignments_take_effect_without_running_the_model(sampler):
    scorer, calls = sampler.scorer, tokens_run(sampler.scorer.model)
    scorer.entropy, scorer.value_head, scorer.layout = True, True, Tokens(log_prob="live")
    sampler.max_new_tokens, sampler.end_tokens, sampler.prompt_key = 3, 22, "question"
    assert not calls and sampler.in_keys == ["question", "prompt_mask"]
    batch = scorer(sampler(prompts("34").rename_key_("prompt", "question")))
    assert scorer.out_keys == ["live", "entropy", "state_value"]
    assert all(batch[key].shape == (1, 5) for key in scorer.out_keys)


def test_another_model_gets_a_trial_of_its_own(sampler):
    sampler.scorer.model = model = tiny_model("soft-capped")
    expected = scored_one_by_one(model, uneven_rows())["log_prob"]
    assert_close(sampler.scorer(uneven_rows())["log_prob"], expected, atol=2e-4, rtol=0)


def test_a_sampler_from_a_release_without_stop_strings_opens(sampler):
    for name in ("stop", "tokenizer", "prompt_key", "prompt_mask_key"):
        del vars(sampler)[name]
    assert pickle.loads(pickle.dumps(sampler))(prompts("34"))["tokens"].shape == (1, 4)


def test_a_subclass_may_have_any_attribute():
    scorer = type("Mine", (TokenScorer,), {})(tiny_model())
    scorer.calls = torch.zeros(())
    assert scorer.calls == 0
