"""Ways of answering, judged by `exact` and by `math`. Each table's rows are `completion | answer`."""

import pytest

from objectives_envs.text import DataError, Example, MathAnswer, exact_answer
from objectives_envs.text.answers import check_answers

RIGHT = r"""
<think>¶¶</think>¶¶Lima | Lima
Perhaps \boxed{12}.</think>It is 15. | 15
[THINK]12?[/THINK]15 | 15
<reasoning>Cusco?</reasoning>¶**Lima** | Lima
The answer is Lima. | Lima
Hmm.¶**Final Answer:** "Lima" | Lima
The answer is (C). | \text{(C)}
\boxed{C} | \text{(C)}
\boxed{\textbf{(C)}} | C
Lima | ["Lima"]
["Lima"] | ["Lima"]
It is 5. | ['5']
[1, 2] | [1,2]
Bogotá | Bogotá
Apollo 11 | apollo 11
\boxed{14} | 14 (pears)
He has 14 green pears. | 14 (pears)
So 14 are left. | 14 (pears)
She picks 14 more in total. | 14 (pears)
1 box | 1 (boxes)
It costs $3.50. | 3.5 (dollars)
\boxed{12} | 12 (square feet)
12 ft² | 12 (square feet)
\boxed{\frac{3}{4}} | 3/4 (cups of flour)
\boxed{1\frac{1}{2}} | 1 1/2 (hours)
At 03:30 PM. | 3:30 (p.m.)
5 kilograms | 5 kg
5 KG | 5 kg
5 | 5 kg
5 kg | 5
\boxed{5\,\mathrm{m\,s^{-2}}} | 5 m/s^2
60 miles per hour | 60 mph
\boxed{5} | 5 \text{ cm}
It is 20 degrees Celsius. | 20°C
\boxed{32.5} | \$32.50
50 percent | 50\%
\boxed{10080} | 10,\!080
5 million | 5000000
$1.2 billion | 1,200,000,000
negative 5 | -5
35€ | 35
答案是35。 | 35
答案是３５元 | 35
\boxed{7.2\times 10^{5}} | 7.2e5
It is 7.2 × 10⁵ m/s. | 7.2e5
\boxed{1.6 \times 10^{-19} \mathrm{~J}} | 1.6e-19
720,000 | 7.2e5
The line is 2x - y + 7 = 0 | 2x-y+7=0
It is 101_2. | 101_2
It was on 2024-01-05. | 2024-01-05
She makes 9 * 2 = $<<9*2=18>>18 a day. | 18
So she makes **$18** per day. | 18
\[¶\text{Total} = 9 \times 2 = 18 \text{ dollars}¶\] | 18
\begin{aligned} x &= 9 + 9 \\ &= 18 \end{aligned} | 18
9 + 9 = 18, 18 * 2 = 36 | 36
After day 3, 18 apples remain. | 18
In 3 days she eats 18 apples. | 18
That is 120 minutes, or 2 hours. | 2
It is 3/4, or 0.75. | 0.75
It's 18 (see above). | 18
He runs 5 times a week. | 5
You need at least \boxed{5} buses. | 5
The answer is 15.¶Check: 15 - 3 = 12 | 15
The answer is 15 (see step 2). | 15
The answer is 15, because 3 + 12 gives that. | 15
Answer: 15¶Confidence: 12 | 15
The answer is Lima. It lies in Peru. | Lima
If the answer is 12, it fails. So it is 15. | 15
Answer:¶1. Add them.¶2. That gives 18. | 18
The number who did not pass is 5. | 5
He did not buy any, so he has 5. | 5
3 + 4 = 7¶So the total comes to 18. | 18
9 x 2 = 18 | 18
\boxed{f(3) = 5} | 5
\boxed{\theta = 30^\circ} | 30
\boxed{a_{n} = 5} | 5
-\boxed{5} | -5
\boxed{5} million | 5000000
So $x^2 = \boxed{4}$. | 4
- \boxed{5} | 5
**Final answer:** $\boxed{5}$ kg.¶¶- 3 steps | 5 kg
\[¶\boxed{5}¶\] | 5
It is 1/2, or \boxed{0.5}. | 0.5
\boxed{2} hours (or 120 minutes) | 2
<answer>\boxed{5}</answer> | 5
NO | no
да | Да
5 fewer | 5 less
He came 5th. | 5
\boxed{12^{\text{th}}} | 12
The area is 18 meters^2. | 18
2x = 10 \Rightarrow x = 5 | 5
x ≈ 3.14 | 3.14
The sum of 3 and 4 is 7 | 7
Answer:18 ✅ | 18
(B) 18 | 18
He is an 18-year-old. | 18
It takes 18 in all | 18 (minutes)
140 minutes + 20 minutes = 160 minutes | 160
10 divided by 2 = 5 | 5
She got 762 M&Ms. | 762
He sold 288 t-shirts. | 288 (t-shirts)
Tom is 20 years old. | 20 (years old)
\boxed{32} | 32 (CDs)
\boxed{3} | 3 (dozen)
\boxed{{106^\circ}} | 106^\circ
"""
WRONG = r"""
<think>Maybe \boxed{12}? No.</think> It is 15. | 12
<think>It must be 12 | 12
<think>\boxed{12}</think> | 12
<think>a</think>Hm <think>12 | 12
5 million | 5
\boxed{5 \text{ thousand}} | 5
5 | 5 million
5万 | 5
5百万 | 5
5 quadrillion | 5
5 Mio | 5
5 thousandths | 5
$5M | 5
5k | 5
5 dozen eggs | 5
negative 5 | 5
minus 5 degrees | 5
5 and a half | 5
5 hours and a half | 5
5 1/2 | 5
5½ | 5
5 squared | 5
5 and two fifths | 5
5 plus two | 5
5 degrees below zero | 5
20 | 20th century
12 | 12 Angry Men (film)
2 thirds | 2
It is not 5. | 5
It isn't 5. | 5
less than 5 | 5
5 or more | 5
the square root of 5 | 5
10 divided by 5 | 5
3 out of 5 | 5
4 or 5 | 5
4 apples or 5 apples | 5
$x=4$ or $x=5$ | 5
between 3 and 5 apples | 5
The roots are 4, 5. | 5
3-5 | 5
3 hours and 5 minutes | 5
6 feet 5 inches | 5
It is $5!$ | 5
the 1990s | 1990
5 g | 5 kg
\boxed{5\text{ g}} | 5\text{ kg}
5 cm^2 | 5 cm
5 km/h | 5 m/s
5 mW | 5 MW
5 cents | 5 (dollars)
5 grams | 5 (kilograms of sand)
€5 | $5
5 minutes | 5 (hours)
20°F | 20°C
14 apples | 14 (pears)
3:30 am | 3:30 pm
500 BC | 500 AD
2 | 2m
\boxed{3} | 3t
\boxed{x} | x + h
\boxed{x^2 h} | x^2
12 | 12 Angry Men
50 | 50 Cent
11 | Apollo 11
\boxed{Apollo 12} | Apollo 11
\boxed{HO2} | H2O
The answer is not Lima. | Lima
The answer is Lima or Cusco. | Lima
A or B | B
Cusco | ["Lima"]
1 | [1, 2]
1.6 \times 10^{-19} | 6.626 \times 10^{-34}
\boxed{0} | 1e-30
\boxed{0.0} | \frac{1}{10^{9}}
\boxed{2^{-100}} | 2^{-99}
\boxed{(1.5 \times 10^{-9}, 1)} | (2.5 \times 10^{-9}, 1)
\boxed{1.5 \times 10^{-29} x} | 2.5 \times 10^{-29} x
\boxed{1000001} | 10^6
7.2 | 7.2e5
101_3 | 101_2
101₃ | 101_{2}
\boxed{101_3} | 101
1:10 | 3:30
\boxed{0.1} | 3:30
2024-05-01 | 2024-01-05
2024-05-01 | 2018
1/5/2024 | 2/10/2024
1940-1946 | 1939-1945
\boxed{1 2} | 2
\boxed{2x - y + 8 = 0} | 2x-y+7=0
\boxed{y = 5} | x = 5
\boxed{x=2, x=3} | 3
\boxed{3} | 2, 3
\boxed{(2, 1)} | (1, 2)
\boxed{[0, 1]} | [0, 1)
\boxed{0.33} | \frac{1}{3}
The answer is 15.¶Check: 15 - 3 = 12 | 12
The answer is 15 (see step 2). | 2
The answer is 15 for all 12 boys. | 12
Answer: 15¶Confidence: 12 | 12
Answer: She has 16 eggs. She sells 9. | 16
The answer is 15. Wait, it is 12. | 15
\boxed{12}. The answer is 15. | 12
\boxed{\frac{M}{m}} | \frac{m}{M}
\boxed{\Delta} | \delta
\boxed{R-r} | 0
\boxed{A+a} | 2a
\boxed{R} | r
CO | Co
\boxed{x^2=4} | 4
\boxed{2x=10} | 10
\boxed{2x=10} | x=5
\boxed{\sin x = 1} | 1
So x + y = 0. | 0
-\boxed{5} | 5
x = - \boxed{5} | 5
\boxed{5} million | 5
\boxed{5} \times 10^3 | 5
\boxed{5} and a half | 5
$\boxed{5}$ g | 5 kg
It is not \boxed{5} | 5
\boxed{4} or \boxed{5} | 5
\boxed{4}, \boxed{5} | 5
\boxed{5} or 6 | 5
\boxed{A} or \boxed{B} | B
\boxed{12}, no: \boxed{15 | 12
It cannot be 5. | 5
I don't think it is 5. | 5
The answer is never 5 | 5
Anything but 5 | 5
At least 5 | 5
3 to 5 | 5
2 in 5 | 5
4 or maybe 5 | 5
It is 4. Or 5. | 5
1 2 3 4 5 | 5
1¶2¶3¶4¶5 | 5
- 5 | 5
5 less | 5 more
5 left | 5 right
"""
RIGHT_AS_MATHEMATICS = r"""
\boxed{0.333333} | \frac{1}{3}
\boxed{0.016667} | \frac{1}{60}
\boxed{(0.333333, 1)} | \left(\frac13, 1\right)
50% | 0.5
\boxed{0.5} | 50\%
\boxed{25\%} | \frac14
\boxed{1.5} | 1 1/2 (hours)
\boxed{\frac{1}{2} \times 10^{-9}} | 5e-10
\boxed{10^{5}} | 1e5
\boxed{-0.5} | -1./2
\boxed{101} | 101_2
\boxed{2:4} | 1:2
The line is y = 2x + 7. | 2x-y+7=0
So $y = 1 + 2x$. | 2x+1
\boxed{5} | x = 5
The roots are $3$ and $2$. | 2, 3
$x=3$ or $x=2$ | 2, 3
\boxed{y = 3, x = 2} | x=2, y=3
\boxed{1+\sqrt{2}, 1-\sqrt{2}} | 1 \pm \sqrt{2}
It is 2√2 cm. | \sqrt{8}
\boxed{4\pi \text{ cm}^2} | \pi \cdot 4
The area is 4π. | 4\pi
\frac{1}{\sqrt{2}} \approx 0.71 | \frac{\sqrt2}{2}
\boxed{mg \cdot 2} | 2 m g
\boxed{\frac{m}{2}} | \frac{1}{2} m
\boxed{2mg} | 2 m g
\boxed{h + x} | x + h
\boxed{-r + R} | R - r
\boxed{-5i + 6} | 6 - 5i
So it is $(x+1)(x-1)$. | x^2-1
The point is $(1, \frac{2}{4})$. | (1, 0.5)
\boxed{(3, \infty) \cup (-\infty, 2)} | (-\infty, 2) \cup (3, \infty)
\boxed{[-2, 7]} | x \in [-2,7]
\boxed{2 \ge x} | x \le 2
\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}} | \begin{pmatrix} 1/2 \\ 2 \end{pmatrix}
\boxed{\frac{\cos x}{\sin x}} | \cot x
\boxed{\frac{60}{2}^\circ} | 30^\circ
It is $5!$ | 120
\boxed{\mathrm{e}^{2}} | e \cdot e
"""


def rows(table):
    return [line.replace("¶", "\n").split(" | ") for line in table.strip().splitlines()]


@pytest.fixture(scope="module")
def math():
    return MathAnswer(seconds=30)


@pytest.mark.parametrize(("completion", "answer"), rows(RIGHT))
def test_both_pay_a_right_answer(math, completion, answer):
    assert (exact_answer("", completion, answer), math("", completion, answer)) == (1, 1)


@pytest.mark.parametrize(("completion", "answer"), rows(WRONG))
def test_neither_pays_a_wrong_answer(math, completion, answer):
    assert (exact_answer("", completion, answer), math("", completion, answer)) == (0, 0)


@pytest.mark.parametrize(("completion", "answer"), rows(RIGHT_AS_MATHEMATICS))
def test_only_math_pays_another_form_of_the_answer(math, completion, answer):
    assert (exact_answer("", completion, answer), math("", completion, answer)) == (0, 1)


@pytest.mark.parametrize("answer", ['["Lima", "Lima, Peru"]', "['a' 'b']", '{"aliases": ["a", "b"]}'])
def test_an_answer_that_lists_several_texts_is_refused(answer):
    check_answers([Example("p", fine) for fine in ('["Lima"]', "[1, 2]", "[0, 1)", None)])
    with pytest.raises(DataError, match=r"line 7: .*--answer-column"):
        check_answers([Example("p", answer, "line 7")])
