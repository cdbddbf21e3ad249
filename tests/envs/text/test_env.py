import math

import pytest
import torch
from torchrl.envs.utils import check_env_specs

from objectives_envs.text import DataError, Example, RewardError, TextEnv
from tests.lm.models import tiny_tokenizer

EXAMPLES = [Example(f"{a}+1=", str(a + 1), source=f"line {a}") for a in (1, 20, 300, 4, 5)]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def make_env(examples=EXAMPLES, tokenizer=None, **options):
    options = {"prompts_per_batch": 2, "group_size": 2, "max_new_tokens": 3, "seed": None, **options}
    return TextEnv(examples, tokenizer or tiny_tokenizer(), **options)


def answer(env, *texts):
    """One step with these answers, padded with the end token."""
    batch = env.reset()
    ids = env.tokenizer(list(texts), padding="max_length", max_length=3, return_tensors="pt")
    chosen = ids["attention_mask"].bool()
    batch["tokens"] = torch.cat([batch["prompt"], ids["input_ids"]], 1)
    batch["attention_mask"] = torch.cat([batch["prompt_mask"], chosen], 1)
    batch["token_mask"] = torch.cat([torch.zeros_like(batch["prompt_mask"]), chosen], 1)
    return env.step(batch)


def stream(env, batches):
    return [answer(env, *["1"] * env.batch_size[0])["example_id"].tolist() for _ in range(batches)]


def prompt_texts(env):
    return [env.tokenizer.decode(row["prompt"][row["prompt_mask"]]) for row in env.reset()]


def test_specs_match_what_the_environment_gives():
    env = make_env()
    env.rand_action = lambda batch: batch.update(env.action_spec.zero())
    check_env_specs(env)


def test_each_prompt_goes_to_a_group_padded_on_the_left():
    env = make_env()
    assert prompt_texts(env) == ["1+1=", "1+1=", "20+1=", "20+1="]
    assert env.reset()["group_id"].tolist() == [0, 0, 1, 1]
    assert env.reset()["prompt_mask"][0].tolist() == [False] * 2 + [True] * 4


def test_the_chat_template_is_used_for_text_and_for_chats():
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    env = make_env([Example("c"), Example(chat)], tiny_tokenizer(chat_template=TEMPLATE), group_size=1)
    assert prompt_texts(env) == ["<s>c</s>>", "<s>a</s><s>b</s>>"]
    with pytest.raises(DataError, match="no chat template"):
        make_env([Example(chat)])


@pytest.mark.parametrize("mask_overlong", [False, True])
def test_only_the_answer_is_judged_and_a_cut_off_one_is_flagged(mask_overlong):
    env = make_env(mask_overlong=mask_overlong)
    batch = answer(env, "2</s>", "</s>", "=21", "20</s>")
    assert env.completions(batch) == ["2", "", "=21", "20"]
    assert batch["next", "reward"][:, 0].tolist() == [1, 0, 1, 0]
    assert batch["next", "overlong"][:, 0].tolist() == [False, False, True, False]
    assert batch["next", "mask_sample"][:, 0].tolist() == [False, False, mask_overlong, False]
    assert batch["next", "terminated"].all()


def test_a_reward_of_none_or_nan_is_marked_as_absent():
    rewards = {"0": None, "1": math.nan, "2": torch.tensor(0.5), "3": False}
    outcome = answer(make_env(reward=lambda prompt, text, answer: rewards[text]), *rewards)["next"]
    assert outcome["rewarded"][:, 0].tolist() == [False, False, True, True]
    assert outcome["reward"][2:, 0].tolist() == [0.5, 0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError.* for line 1"),
        (lambda *_: "1", "returned '1' for line 1"),
        (lambda *_: [1.0], r"returned \[1.0\]"),
        (lambda *_: math.inf, "returned inf"),
    ],
)
def test_a_failing_reward_names_the_example(reward, message):
    with pytest.raises(RewardError, match=message):
        answer(make_env(reward=reward), *"1234")


def test_an_over_long_prompt_is_reported_and_not_cut():
    with pytest.raises(
        DataError, match=r"line 20: the prompt has 5 tokens, over the limit of 4.*2 or more.*to 6"
    ):
        make_env(max_prompt_tokens=4)


def test_each_pass_has_every_example_once_in_a_new_order():
    first, second = stream(make_env(seed=0, prompts_per_batch=5, group_size=1), 2)
    assert sorted(first) == sorted(second) == [0, 1, 2, 3, 4]
    assert first != second
    assert stream(make_env(seed=1, prompts_per_batch=5, group_size=1), 1) != [first]


def test_a_saved_place_continues_the_stream():
    env, fresh = make_env(seed=3), make_env(seed=4)
    stream(env, 2)
    fresh.load_state_dict(env.state_dict())
    assert stream(fresh, 4) == stream(env, 4)


def test_the_empty_state_that_a_collector_saves_changes_nothing():
    env = make_env(seed=3)
    env.load_state_dict({}, strict=True)
    assert stream(env, 2) == stream(make_env(seed=3), 2)


def test_ranks_share_the_prompts_of_one_batch():
    def groups(**rank):
        batch = make_env(seed=0, prompts_per_batch=3, **rank).reset()
        return list(zip(batch["group_id"].tolist(), batch["example_id"].tolist(), strict=True))

    assert sorted(groups(rank=0, world_size=2) + groups(rank=1, world_size=2)) == groups()


def test_a_chat_that_ends_in_the_assistants_turn_is_continued():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bc"}]
    empty = [chat[0], {"role": "assistant", "content": ""}]
    env = make_env([Example(chat), Example(empty)], tiny_tokenizer(chat_template=TEMPLATE), group_size=1)
    assert prompt_texts(env) == ["<s>a</s><s>bc", "<s>a</s>>"]


def test_a_special_tag_stays_in_the_completion():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"]})
    env = make_env(tokenizer=tokenizer, group_size=1)
    assert env.completions(answer(env, "<think>1</s>", "<s>2")) == ["<think>1", "2"]


def test_a_huge_prompt_is_refused_before_the_tokenizer_sees_it():
    with pytest.raises(DataError, match="30,000,000 characters, over the limit of 1,000,000"):
        make_env([Example("1" * 30_000_000)])
