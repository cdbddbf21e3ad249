import re

import pytest

from objectives_envs.text import DataError, Example, exact_answer, hold_out, sums


def numbers(example):
    return sorted(map(int, re.findall(r"\d+", example.prompt)))


def test_the_built_in_answers_are_the_sums():
    task = sums()
    assert all(example.answer == str(sum(numbers(example))) for example in [*task.train, *task.held_out])


def test_no_held_out_sum_is_trained_on_in_any_order_or_wording():
    task = sums()
    assert len({example.prompt for example in task.held_out}) >= 100
    assert {tuple(numbers(e)) for e in task.held_out}.isdisjoint(tuple(numbers(e)) for e in task.train)


@pytest.mark.parametrize(("different", "count", "kept_out"), [(50, 4, 4), (50, 128, 10), (2, 128, 1)])
def test_a_held_out_prompt_leaves_training_with_its_repeats(different, count, kept_out):
    examples = [Example(f"p{index % different}") for index in range(3 * different)]
    task = hold_out(examples, count)
    assert len(task.held_out) == kept_out
    assert task.train == [example for example in examples if example not in task.held_out]
    assert hold_out(examples, count) == task


def test_one_prompt_cannot_be_split():
    with pytest.raises(DataError, match="two different prompts"):
        hold_out([Example("a"), Example("a")], 1)


def test_repeating_the_question_earns_nothing():
    task = sums()
    assert not any(exact_answer(e.prompt, e.prompt, e.answer) for e in [*task.train, *task.held_out])
