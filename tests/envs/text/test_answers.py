import pytest

from objectives_envs.text import exact_answer


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("7", "7"),
        ("3 + 4 = 7.", "7"),
        ("It is 7, I think", "7.0"),
        ("10-3", "3"),
        ("2 - 5 = -3", "-3"),
        ("−3", "-3"),
        ("1,200 apples", "1200"),
        ("1200", "1,200"),
        ("1200", "1.2e3"),
        ("7.5", "7,5"),
        ("about .5", "0.50"),
        ("12345678901234567890123456789012345", "12345678901234567890123456789012345"),
        (" new  YORK.\n", "New York"),
        ("1/2", "1/2"),
    ],
)
def test_the_right_answer_earns_one(completion, answer):
    assert exact_answer("", completion, answer) == 1


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("", "7"),
        ("8", "7"),
        ("17", "7"),
        ("-7", "7"),
        ("7.5", "7"),
        ("1.7", "7"),
        ("7 or 8", "7"),
        ("3 + 4", "7"),
        ("print(3 + 4)", "7"),
        ("1,200", "200"),
        ("2", "1/2"),
        ("12345678901234567890123456789012346", "12345678901234567890123456789012345"),
        ("not Paris", "Paris"),
    ],
)
def test_anything_else_earns_nothing(completion, answer):
    assert exact_answer("", completion, answer) == 0


def test_without_an_answer_there_is_no_reward():
    assert exact_answer("", "7", None) is None
