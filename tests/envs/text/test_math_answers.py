import pytest

from objectives_envs.text import MathAnswer


@pytest.fixture(scope="module")
def judge():
    return MathAnswer(seconds=30)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"\boxed{0.5}, in 3 steps", r"Half of it is $\boxed{\frac{1}{2}}$.", 1),
        ("It is 1/2.", "0.5", 1),
        ("It costs $18 in all.", "9 + 9\n#### 18", 1),
        ("So **1,200**.", "#### 1200", 1),
        (r"We have $x$, so \(2 + x\)", "$x+2$", 1),
        (r"\frac{1}{2}", "2", 0),
        ("3 + 4", "4", 0),
        ("$5$, no, 7", "5", 0),
        ("", "5", 0),
        ("It is -$5", "5", 0),
        ("It is -$5", "-5", 1),
        (r"It is -\$0.5", r"-\frac{1}{2}", 1),
        ("It is 1 200", "200", 0),
        (r"It is 1\,200", "1200", 1),
        ("Answer:5", "5", 1),
        ("0.0000001", "0.0000002", 0),
        (r"\boxed{Mali}", "Lima", 0),
        (r"\boxed{on}", r"\text{no}", 0),
        ("lima.", "Lima", 1),
        (r"\boxed{2,1}", "1,2", 1),
        ("5", None, None),
    ],
)
def test_formulas_are_compared_as_mathematics(judge, completion, answer, reward):
    assert judge("", completion, answer) == reward


def test_generated_text_is_not_run(judge, tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    for text in (code, rf"\boxed{{{code}}}", rf"$\text{{{code}}}$", f"#### {code}"):
        assert judge("", text, "1") == 0
    assert not list(tmp_path.iterdir())


def test_an_answer_that_takes_too_long_earns_nothing_and_the_next_is_judged(judge, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(judge, "seconds", 0.5)
        assert judge("", r"\boxed{9^{9^{9^{9}}}}", "1") == 0
    assert judge("", "2/2", "1") == 1
