import pytest

from objectives_envs.text import exact_answer


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("7", "7"),
        ("3 + 4 = 7.", "7"),
        ("It is 7, I think", "7.0"),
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
        ("It is 18.", "Nine and nine make 18.\n#### 18"),
        ("So $1234", "2 * 617 = <<2*617=1234>>1234\n#### 1,234\n"),
        ("#### -3\nThat took 2 steps.", "#### -3"),
        ("#### Step 1\nIt is 18", "18"),
        ("0.125", "0,125"),
        ("0,125", "0.125"),
        (r"$\boxed{18}$, after 2 steps", "18"),
        (r"\boxed{17}, no: \boxed{x = 18}", "18"),
        (r"\boxed{\$1{,}200 \text{ a day}}", "1200"),
        (r"\boxed{\text{Paris}}", "paris"),
        (r"\boxed{ \dfrac{1}{2} }", r"Half of it, so $\boxed{\frac{1}{2}}$."),
        (r"\boxed{\{1, 2\}}", r"So $\boxed{\{1,2\}}$"),
        ("It is 1/2", "1/2"),
        (r"It is $-\frac{1}{2}$.", "-1/2"),
        ("It is –5", "-5"),
        ("It is 1 200", "1200"),
        (r"\boxed{1e+3}", "1000"),
        *(
            (rf"\boxed{{{text}}}", "18")
            for text in (r"18 \text{ cm}^2", r"18\,\mathrm{m}^{3}", "x = 9 + 9 = 18")
        ),
        ("<answer>It is 18!</answer>", "18"),
        ("It is 90", r"The angle is $\boxed{90^\circ}$."),
        ("<think>2 or 3</think><answer>7</answer> of 9", "7"),
        *((text, "18") for text in ("**18**", "It is $18$.", r"\(18\)", "18%", "18kg", "18 a day", "(18)")),
        *(
            (text, "18")
            for text in ("So:\n- 18", "Answer: 18", "9 * 2 = 18", "18/hour", "18 - I think", "18!")
        ),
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
        ("125", "0,125"),
        ("0,125", "125"),
        ("7,5", "5"),
        ("It is 9", "Nine and 9 make 18.\n#### 18"),
        (r"\boxed{17}, or 18", "18"),
        (r"\boxed{}", r"\boxed{}"),
        (r"\boxed{1 2}", "12"),
        ("It is 1 200", "200"),
        ("1 1/2", "1/2"),
        ("6/2", "3"),
        *((text, "5") for text in ("It is –5", "It is -(5)", r"So $x \neq 5$", "x != 5")),
        *(
            (rf"\boxed{{{text}}}", "3")
            for text in ("1, 2, 3", r"2 \text{ or } 3", "x=2, x=3", r"x \neq 3", "3!", "3 < a", "- 3", "3 x")
        ),
        *(
            (text, "2")
            for text in (r"\frac{1}{2}", r"\boxed{\frac{1}{2}}", r"\frac{2}{x}", r"\frac12", "1/2")
        ),
        *(
            (text, "2")
            for text in ("10-2", "3 + 2", "x^2", "3**2", r"\sqrt{2}", "sqrt(2)", "√2", "1e2", "2x")
        ),
        *(
            (text, "2")
            for text in (r"2\pi", "2²", "(1, 2)", "1:2", r"3 \times 2", "2 + y", "2/x", "x_2", "x > 2")
        ),
    ],
)
def test_anything_else_earns_nothing(completion, answer):
    assert exact_answer("", completion, answer) == 0


def test_without_an_answer_there_is_no_reward():
    assert exact_answer("", "7", None) is None
