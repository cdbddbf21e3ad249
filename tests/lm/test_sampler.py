import pytest
import torch
import transformers as hf
from tensordict import TensorDict
from torch.testing import assert_close

from objectives import Tokens, grpo
from objectives.lm import TokenSampler, TokenScorer
from objectives_envs.text import Example, TextEnv
from tests.lm.models import (
    ARCHITECTURES,
    END,
    SMOLLM,
    prompts,
    scored_one_by_one,
    tiny_model,
    tiny_tokenizer,
    tokens_run,
)

UNEVEN = ("..3456", "789345", "3456..", ".....5", "789345", ".34.56")


@pytest.mark.filterwarnings("ignore:.*which is slow")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampled_log_probs_equal_those_of_each_row_alone(architecture):
    model = tiny_model(architecture)
    sampler = TokenSampler(TokenScorer(model, temperature=1.5), max_new_tokens=6, end_tokens=[END, 7, 8, 9])
    batch = sampler(prompts(*UNEVEN * 2))

    assert len(batch["token_mask"].sum(1).unique()) > 1
    expected = scored_one_by_one(model, batch, temperature=1.5)["log_prob"]
    assert_close(batch["generation_log_prob"], expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("settings", [{"temperature": 0.5}, {"top_p": 0.7}, {"top_k": 3, "temperature": 2.0}])
@pytest.mark.parametrize("architecture", ["llama", "absolute positions", "soft-capped", "lora"])
def test_the_first_ratio_is_one(architecture, settings):
    scorer = TokenScorer(tiny_model(architecture), **settings)
    batch = TokenSampler(scorer, max_new_tokens=5)(prompts(*UNEVEN))
    batch.update({"old_log_prob": batch["generation_log_prob"], "advantage": torch.ones(len(batch))})
    out = grpo(scorer, clip=1e-3)(batch)
    assert out["clip_fraction"] == 0
    assert out["loss_objective"].item() == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize("top_k", [None, 3])
def test_tokens_are_drawn_as_often_as_the_model_says_whatever_its_generation_config(top_k):
    model = tiny_model().eval()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    scorer = TokenScorer(model, temperature=2.0, top_k=top_k)
    drawn = TokenSampler(scorer, max_new_tokens=1)(prompts("34").expand(20_000, 1).reshape(-1))["tokens"][
        :, -1
    ]

    logits = model(torch.tensor([[3, 4]])).logits[0, -1] / 2
    expected = logits.masked_fill(logits < logits.topk(top_k or len(logits)).values[-1], -torch.inf).softmax(
        0
    )
    assert_close(drawn.bincount(minlength=len(logits)) / len(drawn), expected, atol=0.012, rtol=0)
    assert (expected[drawn] > 0).all()


def test_the_end_token_is_trained_although_it_is_also_the_padding():
    model = tiny_model("head with a bias")
    model.lm_head.bias.data[END] += 3
    scorer = TokenScorer(model)
    batch = scorer(TokenSampler(scorer, max_new_tokens=4)(prompts(*["324"] * 30)))

    ended = 0
    for row in batch:
        answer = row["tokens"][3:].tolist()
        length = answer.index(END) + 1 if END in answer else 4
        ended += length < 4
        assert row["token_mask"].tolist() == [3 <= column < 3 + length for column in range(7)]
        assert row["attention_mask"].tolist() == [column < 3 + length for column in range(7)]
        assert row["log_prob"][2 + length] < 0
    assert 0 < ended < 30


def test_either_of_two_end_tokens_ends_an_answer_and_counts_as_finished():
    model = tiny_model("head with a bias")
    model.generation_config.eos_token_id = [END, 7]
    model.lm_head.bias.data[[END, 7]] += 2
    tokenizer = tiny_tokenizer()
    env = TextEnv([Example("1+1=", "2")], tokenizer, prompts_per_batch=1, group_size=200, max_new_tokens=2)
    batch = env.step(TokenSampler(TokenScorer(model), max_new_tokens=2)(env.reset()))

    answers = [row["tokens"][row["token_mask"]].tolist() for row in batch]
    ended = [answer[-1] in (END, 7) for answer in answers]
    assert {(len(answer), answer[-1]) for answer in answers} > {(1, END), (1, 7), (2, END), (2, 7)}
    assert not any(token in (END, 7) for answer in answers for token in answer[:-1])
    assert batch["ended"][:, 0].tolist() == (~batch["next", "overlong"][:, 0]).tolist() == ended
    assert "4" not in "".join(env.completions(batch))  # the text of token 7


def test_without_an_attention_mask_answers_are_padded_on_the_right_only():
    model = tiny_model()
    scorer = TokenScorer(model, temperature=3.0, layout=Tokens(attention_mask=None))
    sampler = TokenSampler(scorer, max_new_tokens=4, end_tokens=range(7))
    batch = scorer(sampler(prompts(*UNEVEN)))
    assert "attention_mask" not in batch and None not in (*sampler.out_keys, *scorer.in_keys)
    assert batch["tokens"][[0, 5], :4].tolist() == [[3, 4, 5, 6]] * 2
    expected = scored_one_by_one(model, batch.set("attention_mask", batch["tokens"] >= 0), 3.0)["log_prob"]
    assert_close((batch["log_prob"], batch["generation_log_prob"]), (expected,) * 2, atol=2e-4, rtol=0)


def test_greedy_answers_equal_those_of_generate():
    model = tiny_model("absolute positions").eval()
    batch = prompts("..3456", "789345")
    expected = model.generate(batch["prompt"], attention_mask=batch["prompt_mask"], max_new_tokens=5)
    found = TokenSampler(TokenScorer(model), max_new_tokens=5, greedy=True)(batch)
    assert torch.equal(found["tokens"][:, : expected.shape[1]], expected)


def test_each_prompt_runs_once_and_finished_rows_leave_the_batch():
    sampler = TokenSampler(TokenScorer(tiny_model(), temperature=5.0), max_new_tokens=4, end_tokens=range(8))
    shapes = tokens_run(sampler.scorer.model)
    writing = sampler(prompts(*UNEVEN * 3))["token_mask"].sum(0)[7:].tolist()
    assert shapes == [(3, 6)] + [(count, 1) for count in writing]
    assert writing[-1] < 18


def test_sampling_without_a_cache_is_announced():
    with pytest.warns(UserWarning, match="which is slow"):
        TokenSampler(TokenScorer(tiny_model("offset positions")), max_new_tokens=1)


def test_a_generator_makes_sampling_repeatable_and_spares_the_global_one():
    scorer, state = TokenScorer(tiny_model()), torch.get_rng_state()
    first, second = (
        TokenSampler(scorer, max_new_tokens=5, generator=torch.Generator().manual_seed(1))(prompts(*UNEVEN))
        for _ in range(2)
    )
    assert torch.equal(first["tokens"], second["tokens"])
    assert torch.equal(torch.get_rng_state(), state)


def test_bad_input_is_refused_with_its_cause():
    scorer = TokenScorer(tiny_model())
    with pytest.raises(ValueError, match="Pass TokenScorer"):
        TokenSampler(scorer.model, max_new_tokens=1)
    with pytest.raises(ValueError, match=r"max_new_tokens must be .* 1 or more"):
        TokenSampler(scorer, max_new_tokens=0)
    with pytest.raises(TypeError, match="min_p"):
        TokenSampler(scorer, max_new_tokens=1, min_p=0.1)
    with pytest.raises(ValueError, match="Row 1 has no prompt"):
        TokenSampler(scorer, max_new_tokens=1)(prompts("34", ".."))
    scorer.model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        TokenSampler(scorer, max_new_tokens=1)(prompts("34"))


def test_a_real_chat_model_scores_its_own_answers_alike():
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    chats = [[{"role": "user", "content": text}] for text in ("What is 1 + 8?", "Hi") * 2]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    scorer = TokenScorer(model, temperature=0.3)
    batch = TensorDict(prompt=ids["input_ids"], prompt_mask=ids["attention_mask"], batch_size=[4])

    with torch.no_grad():
        batch = scorer(TokenSampler(scorer, max_new_tokens=10)(batch))
        expected = scored_one_by_one(model, batch, temperature=0.3)["log_prob"]
    assert tokenizer.pad_token_id == tokenizer.eos_token_id in batch["tokens"][batch["token_mask"]]
    assert_close(batch["log_prob"], expected, atol=1e-3, rtol=0)
    assert_close(batch["generation_log_prob"], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("stop", ["10", ["0+1", "00"]])
def test_an_answer_ends_with_the_token_that_completes_a_stop_string(stop):
    model, tokenizer = tiny_model("head with a bias"), tiny_tokenizer()
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-30)[[END, 3, 4, 13]] = torch.tensor([-2.0, 0, 0, 0])
    sampler = TokenSampler(TokenScorer(model), max_new_tokens=6, stop=stop, tokenizer=tokenizer)
    batch = sampler(prompts(*["434"] * 100))  # "101", which must not count

    stops, kinds = ("</s>", *sampler.stop), set()
    for row in batch:
        text = tokenizer.decode(row["tokens"][row["token_mask"]])
        assert not any(each in text[:-1] for each in stops)
        assert row["ended"] == text.endswith(stops) and (row["ended"] or len(text) == 6)
        assert row["stopped"] == text.endswith(stops[1:])
        kinds.add((row["ended"].item(), row["stopped"].item()))
    assert len(kinds) == 3


def test_the_text_environment_keeps_a_stop_string_and_takes_it_for_no_end_token():
    model, tokenizer, examples = tiny_model("head with a bias"), tiny_tokenizer(), [Example("1+1=", "2")]
    model.lm_head.bias.data[[3, 4]] += 200
    env = TextEnv(examples, tokenizer, prompts_per_batch=1, group_size=50, max_new_tokens=4)
    sampler = TokenSampler(
        TokenScorer(model, temperature=3.0), max_new_tokens=4, stop="11", tokenizer=tokenizer
    )
    batch = env.step(sampler(env.reset()))
    assert env.completions(batch) == [tokenizer.decode(row["tokens"][row["token_mask"]]) for row in batch]
    assert batch["stopped"].any() and batch["next", "overlong"].equal(~batch["stopped"])


@pytest.mark.parametrize("mask", ["attention_mask", None])
def test_a_second_call_adds_a_turn(mask):
    scorer = TokenScorer(tiny_model(), temperature=2.0, layout=Tokens(attention_mask=mask))
    sampler = TokenSampler(scorer, max_new_tokens=3, end_tokens=range(9))
    batch = sampler(prompts(*UNEVEN))
    first, reply = batch.clone(), torch.full((6, 2), 7)
    real = first["token_mask"].flip(1).cumsum(1).flip(1) > 0 if mask is None else first[mask]
    batch["prompt"] = torch.cat([first["tokens"], reply], 1)
    batch["prompt_mask"] = torch.cat([real, reply > 0], 1)
    batch = scorer(sampler(batch))

    for before, row in zip(first, batch, strict=True):
        flags, counts = row["token_mask"].unique_consecutive(return_counts=True)
        assert flags.sum() == 2 and counts[1] == before["token_mask"].sum()
    assert_close(batch["generation_log_prob"], batch["log_prob"], atol=2e-4, rtol=0)


def test_a_second_call_that_would_lose_the_answers_is_refused():
    sampler = TokenSampler(TokenScorer(tiny_model()), max_new_tokens=2)
    batch = sampler(prompts("34", "56"))
    with pytest.raises(ValueError, match="already holds answers"):
        sampler(batch)
    assert sampler(batch.exclude(*sampler.out_keys))["tokens"].shape == (2, 4)
