"""Reward functions as people write them for this package, for TRL and for verl."""

import asyncio
import copy
import json
import math

import pytest
import torch

from objectives_envs.text import Example, RewardError
from objectives_envs.text.rewards import Panel, Sample
from tests.envs.text.test_env import TEMPLATE, answer, make_env
from tests.lm.models import tiny_tokenizer

CHAT = [{"role": "user", "content": "1"}]
TRUTH = {"nums": [3, 5], "target": 15}
EXAMPLES = [
    Example(CHAT, "text", columns={"prompt": CHAT, "level": 3, "data_source": "a"}, stored_answer=TRUTH),
    Example("2", "two", columns={"question": "2", "answer": 2, "extra_info": {"index": 7}}),
]


def judged(reward, **options):
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE)
    return answer(make_env(EXAMPLES, tokenizer, group_size=1, reward=reward, **options), "4</s>", "56")[
        "next"
    ]


def rewards(reward, **options):
    return judged(reward, **options)["reward"][:, 0].tolist()


def test_a_trl_reward_gets_the_batch_and_every_column_by_keyword():
    seen = {}

    def reward(completions, log_metric, **kwargs):
        log_metric("name", 1.0)
        seen.update(kwargs, completions=completions)
        return torch.tensor([1.0, 2.0])

    assert rewards(reward) == [1, 2]
    assert seen["completions"] == [[{"role": "assistant", "content": "4"}], "56"]
    assert (seen["prompts"], seen["completion_ids"]) == ([CHAT, "2"], [[7, 2], [8, 9]])
    assert (seen["level"], seen["answer"], seen["question"]) == ([3, None], ["text", 2], [None, "2"])


def test_what_a_trl_reward_logs_is_kept_and_must_be_a_number():
    def reward(completions, log_metric):
        log_metric("length", completions[0])
        return [0]

    panel = Panel(reward, None, EXAMPLES)
    for completion in ("3", "4.5"):
        panel([Sample(EXAMPLES[1], completion, [])], None)
    assert panel.logged == {"length": [3, 4.5]}
    with pytest.raises(RewardError, match="the reward reward raised ValueError"):
        panel([Sample(EXAMPLES[1], "long", [])], None)


def test_a_verl_reward_gets_each_argument_in_its_place():
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": len(solution_str), "note": "extra"}

    assert rewards(compute_score) == [1, 2]
    assert seen == [("a", "4", TRUTH, {}), (None, "56", "two", {"index": 7})]


async def later(completions, **kwargs):
    await asyncio.sleep(0)
    return [4, 56]


async def later_for_one(solution_str, **kwargs):
    return int(solution_str)


@pytest.mark.parametrize(
    "reward",
    [
        later,
        later_for_one,
        lambda solution_str, ground_truth, method="strict": int(solution_str),
        lambda data_sources, solution_strs, ground_truths, extra_infos: list(map(int, solution_strs)),
        lambda prompts, completions, answer: [4, 56],
        lambda p, c, a: int(c),
        lambda prompt, completion, ground_truth: int(completion),
        lambda completion, answer, prompt: int(completion),
    ],
)
def test_each_form_is_called_as_it_expects(reward):
    assert rewards(reward) == [4, 56]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda **kwargs: 0, "must be a function of"),
        (lambda completion, answer, extra=None: 0, "must be a function of"),
        (lambda data_source, text, truth, extra=None: 0, "must be a function of"),
        (lambda completions, solution_str: 0, "not both"),
        (lambda completions, solution, **kwargs: 0, "'solution'. It can take .*level"),
        (lambda completions: [1], "Return a list of 2"),
        (lambda completions: 1.0, "Return a list of 2"),
        (lambda completions: 1 / 0, "raised ZeroDivisionError"),
        (lambda completions: json.loads(""), r"raised JSONDecodeError.*test_rewards.py, line \d+\) for"),
    ],
)
def test_a_reward_that_does_not_fit_is_refused(reward, message):
    with pytest.raises(RewardError, match=message):
        rewards(reward)


def test_several_rewards_are_weighted_and_one_that_cannot_judge_drops_out():
    def first(completions):
        return [2, None]

    outcome = judged([first, lambda p, c, a: int(c), first], reward_weights=[0.5, -1, 10])
    assert outcome["reward"][:, 0].tolist() == [1 - 4 + 20, -56]
    assert set(outcome["rewards"].keys()) == {"first", "<lambda>", "first_3"}
    assert outcome["rewards", "<lambda>"][:, 0].tolist() == [4, 56]
    assert math.isnan(rewards([first, first])[1])


def test_a_reward_cannot_change_the_stored_rows():
    def ours(prompt, completion, answer):
        return prompt[0].clear() if isinstance(prompt, list) else None

    def for_trl(prompts, completions, extra_info):
        return [prompts[0].append(1), extra_info[1].clear()]

    def for_verl(solution_str, ground_truth, extra_info):
        return extra_info.clear() or (ground_truth["nums"].clear() if solution_str == "4" else None)

    before = copy.deepcopy([vars(example) for example in EXAMPLES])
    judged([ours, for_trl, for_verl])
    assert [vars(example) for example in EXAMPLES] == before
