"""Equations, ratios, intervals, matrices and words: what is the same answer, and what only looks like it."""

import random
from fractions import Fraction

import pytest

from verl_opd.rewards.math import compute_score
from verl_opd.rewards.math_comparison import equivalent

FORMATS = ("tags_or_box", "box", "r1", "anywhere")


def pairs(table):
    return [tuple(side.strip() for side in line.split("¦")) for line in table.strip().splitlines()]


def column(*entries, brackets="pmatrix"):
    return rf"\begin{{{brackets}}}" + r" \\ ".join(map(str, entries)) + rf"\end{{{brackets}}}"


def scores(truth, answer):
    response = rf"Hm. </think> <answer> \boxed{{{answer}}} </answer>"
    return {compute_score("any", response, truth, answer_format=name) for name in FORMATS}


@pytest.mark.parametrize(
    ("truth", "answer", "score"),
    [
        ("I=2", "I=3", 0),
        ("3:4:5", "3:5:4", 0),
        ("1", "x^2+y^2=1", 0),
        (f"y=c{column(1, 2)}", f"y=c{column(1, 3)}", 0),
        ("6m", "6", 0),
        ("(-2, 5)", "-2<x<5", 1),
        (r"6\sqrt{5}", r"6\sqrt(5)", 1),
        (r"\text{No such triangle exists}", r"\text{No such triangle exists}", 1),
        ("The series diverges.", "the series diverges", 1),
        (r"\text{6:15 a.m.}", r"6:15 \text{ a.m.}", 1),
        ("2t", "t + t", 1),
    ],
)
def test_every_format_compares_alike(truth, answer, score):
    assert scores(truth, answer) == {score}


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [("Let me see.\nThe answer is Nadia.", r"\text{Nadia}", 1), ("It is Omar", "Nadia", 0), ("So 40%", "0.4", 1)],
)
def test_anywhere_finds_words_and_percentages(response, truth, score):
    assert compute_score("any", response, truth, answer_format="anywhere") == score


EQUAL = r"""
I=2 ¦ I = \frac42
I=2 ¦ 2
x^2+y^2=1 ¦ 2y^2 = 2 - 2x^2
y=3x+1 ¦ 3x - y + 1 = 0
y=\frac{2}{x} ¦ xy=2
y=3x+1 ¦ 1+3x
y=e^{2t} ¦ y(t) = \exp(2t)
f(x)=2x ¦ 2x
m+n=17 ¦ 17
\angle ABC = 40^\circ ¦ 40
\frac{dy}{dx}=2y ¦ \frac{dy}{dx} = y+y
y'=2y ¦ y^{\prime}=y \cdot 2
\log_9 27=\frac32 ¦ 1.5
x=\sqrt2 \approx 1.414 ¦ x=\sqrt2 \approx 1.41
x=1, y=2 ¦ y=2, x=1
(1,2) ¦ y=2, x=1
(x,y)=(1,2) ¦ x=1 \text{ and } y=2
p=3,q=2;p=7,q=5 ¦ (7,5),(3,2)
x=\pm 3 ¦ x=-3 \text{ or } x=3
2\pm\sqrt3 ¦ 2-\sqrt3, 2+\sqrt3
\frac{1\pm\sqrt5}{2} ¦ \{\frac12-\frac{\sqrt5}2, \frac{1+\sqrt5}2\}
x\in\{1,4\} ¦ x=4, x=1
x=1,4 ¦ 4 or 1
3:4:5 ¦ 6 : 8 : 10
1:\sqrt3:2 ¦ \sqrt3:3:2\sqrt3
3:4 ¦ \frac34
(-2,5] ¦ 5 \geq x > -2
(-2,5) ¦ x>-2 \text{ and } x<5
(-2,5) ¦ \{t \mid -2<t<5\}
x \in [1,\infty) ¦ x \geqslant 1
x>2 ¦ 2<x
x>2 ¦ -3x<-6
0<x\le1 ¦ 1\ge x>0
(a,b) ¦ a<x<b
(-\infty,1)\cup(3,+\infty) ¦ x>3 \text{ or } x<1
(-\infty,1)\cup(3,\infty) ¦ (3,∞) U (-∞,1)
(0,1)\cup(1,\infty) ¦ x>0, x\neq1
x\ne2 ¦ \mathbb{R}\setminus\{2\}
|x-1|<2 ¦ (-1,3)
\{0\}\cup[1,2] ¦ x=0 \text{ or } 1\le x\le2
(-\infty,\infty) ¦ \text{all real numbers}
\left[\begin{array}{rr}1&2\\3&4\end{array}\right] ¦ \begin{pmatrix} 1 & 2 \\ 3 & 2^2 \\ \end{pmatrix}
\frac12\begin{bmatrix}1&2\\3&4\end{bmatrix} ¦ \begin{pmatrix}0.5&1\\3/2&2\end{pmatrix}
\mathbf{y}=c\begin{pmatrix}1\\2\end{pmatrix}e^{t} ¦ y=\begin{bmatrix}ce^t\\2ce^t\end{bmatrix}
\begin{pmatrix}1\\-2\\3\end{pmatrix} ¦ \langle 1,-2,3\rangle
\sqrt{2(x+1)} ¦ sqrt(2(x+1))
2^{n+1} ¦ 2^(n+1)
2\sqrt{10} ¦ 2√10
6 ¦ 2(3)
12 ¦ 2\binom{4}{2}
\frac52 ¦ 2 1/2
\frac16 ¦ 0.1\overline{6}
\frac{1-i}{2} ¦ \frac{1}{1+\mathrm{i}}
\frac12 ¦ \sin 30^\circ
\sec^2 x+C ¦ c+1+\tan^2 x
\lfloor n/2\rfloor+1 ¦ 1+\left\lfloor\frac{n}{2}\right\rfloor
\sum_{n=0}^{\infty}(n+1)x^n ¦ \sum_{k=0}^\infty x^k(1+k)
1{,}250{,}000 ¦ \$1,250,000.00
12,\!500\pi ¦ 12500\pi
35\% ¦ 0.35
35\% ¦ 35 \text{ percent}
9\text{ cm}^2 ¦ 9 square centimeters
3 \times 10^{9} Hz ¦ 3e9
(3,4) \text{ m} ¦ (3,4)
31_7 ¦ 31
31_7 ¦ 31_{7}
\text{(B)} ¦ B
\textbf{(B) } 12 ¦ 12
\textbf{(B) } 12 ¦ B
\text{Yes} ¦ yes
\text{odd} ¦ Odd.
\text{red and blue} ¦ blue, red
收敛 ¦ \text{收敛}
ab ¦ ba
5 ¦ 5 \text{ boys and girls}
5 ¦ 5 men
22 ¦ 22^{\text{nd}}
5.2 ¦ \approx £5.20
\Delta x = 5 ¦ 5
\gamma+E_1 ¦ E_{1}+\gamma
\frac{3}{2^{5} ¦ 3/32
0.666667 ¦ \frac23
0.6666666666666666 ¦ \frac23
0.30000000000000004 ¦ 0.3
0.142857 ¦ 0.14285714
"""

DIFFERENT = r"""
I=2 ¦ V=2
I^2R ¦ -R
1 ¦ x+y=1
1 ¦ xy=1
4 ¦ a^2=4
6 ¦ 2a=6
3 ¦ |x|=3
2+3=5 ¦ 2+4=6
x=2+3=5 ¦ x=2+4=5
x^2+y^2=1 ¦ x^2-y^2=1
x^2=1 ¦ x=1
\int_0^2 t\,dt=2 ¦ \int_1^2 t\,dt=2
\frac{a}{3} for y>0 ¦ \frac{a}{4} for y>0
2:\infty ¦ 3:\infty
y'=2y ¦ y=2y
y''+y=0 ¦ y'+y=0
\frac{dy}{dx}=2 ¦ \frac{dx}{dy}=2
V(0)e^{t} ¦ V(0)e^{-t}
R=2r ¦ r=2R
\frac{R}{r} ¦ \frac{r}{R}
x=1, y=2 ¦ x=2, y=1
(1,2) ¦ y=1, x=2
(1,2) ¦ x=1 \text{ or } x=2
x=\sqrt2 \approx 1.414 ¦ x=\sqrt2 \approx 1.415
n\equiv1\pmod{4} ¦ n\equiv1\pmod{5}
5,3,1,1 ¦ 5,3,3,1
1;2 ¦ 2;1
1,2,3,\ldots ¦ 1,2,3
x=\pm 3 ¦ x=3
2:3:6 ¦ 2:6:3
1:2:3 ¦ \frac16
4:30 ¦ 2:15
7 \text{ a.m.} ¦ 7 \text{ p.m.}
(-2,5) ¦ -2\le x<5
(-2,5) ¦ [-2,5]
(5,-2) ¦ (4,-2)
(5,-2) ¦ -2<x<5
(-2,5) ¦ x>-2 \text{ or } x<5
x>2 ¦ y>2
x>2 ¦ -3x>-6
x>2 ¦ x \ge 2
x\ge3, x\ge0 ¦ x\ge3, x\ge1
(-\infty,1)\cup(3,\infty) ¦ (-\infty,1]\cup(3,\infty)
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ \begin{pmatrix}1&3\\2&4\end{pmatrix}
\begin{pmatrix}1&2\end{pmatrix} ¦ \begin{pmatrix}1\\2\end{pmatrix}
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ (1,2,3,4)
5 ¦ 2(3)
3 ¦ 1 2
6ab ¦ 6
2\pi a b ¦ 2\pi
x+c ¦ x+d
|x| ¦ x
|x-500| ¦ 500-x
\sqrt{x^2-18x+81} ¦ 9-x
\lfloor n/70\rfloor ¦ \lfloor n/80\rfloor
2^{999}x+1 ¦ 2^{999}x+2
0 ¦ e^{-900}
1 ¦ 1+e^{-900}
\ln(7^{400}+1) ¦ \ln(7^{400}+2)
\frac10 ¦ \frac20
\infty ¦ -\infty
\sum_{n=0}^{\infty}(n+1)x^n ¦ \sum_{n=1}^{\infty}(n+1)x^n
\sum_{n=0}^{\infty}(n+1)x^n ¦ \sum_{n=0}^{\infty}(n+2)x^n
\unknown{\frac12}+1 ¦ \unknown{\frac12}+2
31_7 ¦ 31_8
9\text{ cm}^2 ¦ 9\text{ cm}^3
9\text{ cm} ¦ 9\text{ meters}
2 \text{ or } 3 ¦ 2
5 ¦ negative 5
\textbf{(B) } 12 ¦ \textbf{(C) } 12
\text{on} ¦ no
BCA ¦ ABC
Ada is taller ¦ Bo is taller
local maximum at 2 ¦ local minimum at 2
After 2 days it is 5 ¦ After 3 days it is 5
0.1234567 ¦ 0.1234568
0.1234560 ¦ 0.1234561
1.23456\times10^{30} ¦ 1.23457\times10^{30}
3.1415926535897932384 ¦ 3.1415926535897932385
0.3333334 ¦ \frac13
0.5 ¦ 0.5000001
"""


@pytest.mark.parametrize(("one", "other"), pairs(EQUAL))
def test_these_are_the_same_answer(one, other):
    assert equivalent(one, other) and equivalent(other, one)


@pytest.mark.parametrize(("one", "other"), pairs(DIFFERENT))
def test_these_are_different_answers(one, other):
    assert not equivalent(one, other) and not equivalent(other, one)


@pytest.mark.parametrize(
    ("truth", "answer", "is_right"),
    [
        ("5", "2+2=5", False),
        ("5", r"3 \approx 5", False),
        (r"\sqrt2", r"\sqrt2 \approx 1.41", True),
        ("4", "P is 3 and Q is 5", False),
        ("P is 3 and Q is 4", "4", False),
        ("The volume is 12.", "12", True),
        ("12", r"Since $3 \cdot 4 = 12$, the volume is $12$. I hope it is correct.", True),
        (r"\left(1, \frac12\right)", r"\\left(1, \\frac{1}{2}\\right)", True),
    ],
)
def test_the_truth_and_the_answer_have_different_roles(truth, answer, is_right):
    assert equivalent(truth, answer) == is_right


# Each takes three rising positive numbers, and has two spellings. Its value changes with any of them and their order.
KINDS = {
    "equation": ("{0}x+{1}y={2}+z", "z+{2}-{1}y={0}x"),
    "assignments": ("I={0}, E={1}, N={2}", r"N={2} \text{{ and }} I={0}, E={1}"),
    "ratio": ("1:{0}:{1}:{2}", r"2 : 2\cdot{0} : 2\cdot{1} : 2\cdot{2}"),
    "point": ("({0},{1},{2})", column("{0}", "{1}", "{2}", brackets="{bmatrix}")),
    "intervals": (r"(-\infty,{0})\cup[{1},{2})", r"{1}\le x<{2} \text{{ or }} x<{0}"),
    "vector": (
        "y=c" + column("{0}", "{1}", "{2}", brackets="{pmatrix}"),
        "y=" + column(r"c\cdot{0}", r"c\cdot{1}", r"c\cdot{2}", brackets="{bmatrix}"),
    ),
    "root": (r"{0}\sqrt{{x+{1}}}+{2}", r"{2}+{0}sqrt({1}+x)"),
    "words": ("{0} red, then {1} blue; {2} left", r"{0} \text{{ red, then }} {1} \text{{ blue}}; {2} \text{{ left}}"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_another_spelling_is_right_and_no_change_of_a_digit_a_sign_or_the_order_is(kind, seed):
    draw, spellings = random.Random(f"{kind}{seed}"), KINDS[kind]
    numbers = sorted(draw.sample(range(20, 900, 3), 3))
    truth = spellings[0].format(*numbers)
    assert equivalent(truth, spellings[1].format(*numbers))
    place = draw.randrange(3)
    changed = [[*numbers[:place], other, *numbers[place + 1 :]] for other in (numbers[place] ^ 1, -numbers[place])]
    for wrong in (*changed, numbers[::-1], [numbers[1], numbers[0], numbers[2]]):
        assert not any(equivalent(truth, spelling.format(*wrong)) for spelling in spellings), wrong


@pytest.mark.parametrize("places", range(6, 14))
def test_only_the_right_rounding_stands_for_a_fraction(places):
    draw = random.Random(places)
    for _ in range(20):
        exact = Fraction(draw.randrange(100, 900), 101 * draw.choice([3, 7]))
        truth, digits = rf"\frac{{{exact.numerator}}}{{{exact.denominator}}}", round(exact * 10**places)
        low, right, high = (
            f"{each // 10**places}.{each % 10**places:0{places}}" for each in range(digits - 1, digits + 2)
        )
        assert [equivalent(truth, each) for each in (low, right, high)] == [False, True, False]
        assert not equivalent(right, low) and not equivalent(right, high)


def test_an_answer_of_random_pieces_scores_0():
    pieces = r"( ) [ ] { } \{ \} , ; : = < \le \cup \pm \frac \sqrt ^ _ & \\ x I 0 2 or \text{ \infty | \approx"
    draw = random.Random(0)
    for _ in range(300):
        answer = " ".join(draw.choices(pieces.split(), k=draw.randrange(1, 7)))
        assert compute_score("any", f"<answer>{answer}</answer>", ["7919", "(7907, 7919)", "x=7919"]) == 0, answer
