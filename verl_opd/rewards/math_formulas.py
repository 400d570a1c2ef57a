"""The value of a single formula, by math-verify's parser, and when two values are the same."""

import random
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.core.function import AppliedUndef

from verl_opd.rewards.math_numbers import DIGITS, Decimal, differ_in_a_digit, rational

_KEEPING_CASE = ConversionConfig(lowercase_symbols=False)
# The parser would drop these, add up 1 2, or multiply the letters of a sentence.
_UNREADABLE = re.compile(
    r"(?<![\\A-Za-z{])(?:[A-Za-z]{3,} [a-z]{3,}|(?:for|if|when|where)\b)|['\"]|\\dots|\d +\d|(?<![A-Za-z\d{])\d+ *_"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d),(?=\d{3}(?!\d))(?![^(]*\))|\\%", ""),
        (r"([A-Za-z])('+)", lambda primed: f"{primed[1]}_{{{'p' * len(primed[2])}}}"),
        (r"\\gamma|E(?=_)", lambda letter: rf"\text{{{letter[0][-3:]}}}"),  # it has other uses for these letters
        (r"\{matrix\}", "{pmatrix}"),
        # It would take 2(3) for a mixed number.
        (r"(?<=[\d)]) *(?=\\binom|\((?:[-\d/ {}]|\\frac)+\))", r" \\cdot "),
        (r"(?<=\d)(?=[eE])", " "),
    )
]
_TAKES_ANGLES = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
# Formulas with these may agree at many points and differ at others.
_STEPS = (sympy.Abs, sympy.floor, sympy.ceiling, sympy.Max, sympy.Min, sympy.Mod, sympy.sign)
_SERIES = (sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit)  # these cannot be computed at a point
# Large ones come last, since they are slow in an exponent. They tell \sqrt{(x-9)(x-9)} from 9-x.
_SIZES_OF_POINTS = (1, -1, 3, -3, 1, 10_000, -10_000)


def same_formula(expected: str, answer: str) -> bool:
    gold, given = value_of(expected), value_of(answer)
    if gold is None or given is None or differ_in_a_digit(expected, answer):
        return False
    roundings = ((Decimal.read(expected), given), (Decimal.read(answer), gold))
    if same_value(gold, given):
        return True
    return any(decimal and not value.is_Matrix and decimal.is_rounding_of(value.doit()) for decimal, value in roundings)


@lru_cache(maxsize=4096)  # a group's answers share their ground truth
def value_of(text: str) -> Any:
    """An exact expression or matrix, which is not yet worked out; or None."""
    if (number := rational(text)) is not None:
        return number
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if _UNREADABLE.search(text):
        return None
    try:
        has_angles = bool(_TAKES_ANGLES.search(text))
        value = latex2sympy(text, is_real=True, convert_degrees=has_angles, conversion_config=_KEEPING_CASE)
    except Exception:  # it raises nothing more specific
        return None
    if isinstance(value, sympy.MatrixBase):
        value = value.as_immutable()
    if not isinstance(value, sympy.Expr):
        return None
    exact = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    # f(x) and dy/dx are unknowns. Worked out, dy/dx would be 0.
    calls = {call: sympy.Symbol(str(call), real=True) for call in value.atoms(AppliedUndef, sympy.Derivative)}
    # To the parser, I is the imaginary unit and i is a variable.
    letters = {sympy.I: sympy.Symbol("I", real=True), sympy.Symbol("i", real=True): sympy.I}
    with sympy.evaluate(False):
        return value.xreplace(exact | calls | letters)


def same_value(gold: Any, given: Any) -> bool:
    if gold == given:
        return not gold.has(sympy.nan, sympy.zoo)
    gold, given = worked_out(gold), worked_out(given)
    if gold.is_Matrix or given.is_Matrix:
        if not (gold.is_Matrix and given.is_Matrix and gold.shape == given.shape):
            return False
        return all(map(_is_identity, gold.as_explicit(), given.as_explicit()))
    return _is_identity(gold, given)


def worked_out(value: Any) -> Any:
    return value if value.has(*_SERIES) and value.free_symbols else value.doit()


def constant_ratio(first: Any, second: Any) -> Any:
    """The number, other than 0, by which `second` must be multiplied to give `first`; or None."""
    if first.is_Matrix or second.is_Matrix or (first / second).has(*_SERIES, *_STEPS):
        return next((sympy.Integer(sign) for sign in (1, -1) if same_value(first, sign * second)), None)
    ratios = ((first / second).xreplace(point).evalf(DIGITS) for point in _points(first, second))
    ratio = next(ratios)
    is_constant = ratio.is_finite and ratio != 0 and all(_are_close(ratio, other) for other in ratios)
    return ratio if is_constant else None


def _is_identity(gold: Any, given: Any) -> bool:
    """Trying points is much faster than simplifying, and finds more identities."""
    if gold == given:
        return not gold.has(sympy.nan, sympy.zoo)
    difference = gold - given
    if difference.is_Number or difference.has(sympy.nan, sympy.zoo, sympy.oo * sympy.I):
        return bool(difference == 0)
    if gold.has(*_SERIES) and given.has(*_SERIES):
        return _is_identity(*_with_unknowns_for_series(gold, given))
    if difference.has(*_SERIES):
        return bool(sympy.simplify(difference) == 0)
    # The root of a number of 600 digits changes only in its 600th digit when 1 is added.
    numbers = gold.atoms(sympy.Rational) | given.atoms(sympy.Rational)
    sizes = [(number.p * number.q).bit_length() for number in numbers]
    digits, has_zero = DIGITS + max(sizes, default=0), 0 in (gold, given)
    for point in _points(gold, given, digits=digits):
        first, second = (value.xreplace(point).evalf(digits) + int(has_zero) for value in (gold, given))
        if not _are_close(first, second, digits):
            return False
    needs_proof = has_zero or difference.has(*_STEPS) or not difference.is_Add
    return not needs_proof or bool(sympy.simplify(difference) == 0)


def _with_unknowns_for_series(*values: Any) -> list[Any]:
    """Series with the same range and the same terms become one unknown. Summing them would take seconds."""
    seen: list[Any] = []

    def unknown(series: Any) -> Any:
        index = next((index for index, other in enumerate(seen) if _have_same_terms(series, other)), len(seen))
        seen.append(series)
        return sympy.Symbol(f"series {index}", real=True)

    def replaced(value: Any) -> Any:
        if isinstance(value, _SERIES):
            return unknown(value)
        return value.func(*map(replaced, value.args)) if value.has(*_SERIES) else value

    return list(map(replaced, values))


def _have_same_terms(one: Any, other: Any) -> bool:
    if one.func != other.func or isinstance(one, sympy.Limit) or len(one.limits) != len(other.limits):
        return bool(one == other)
    renamed = other.xreplace(dict(zip(other.variables, one.variables, strict=True)))
    return one.limits == renamed.limits and _is_identity(one.function, renamed.function)


def _points(*values: Any, digits: int = DIGITS) -> Iterator[dict[Any, Any]]:
    """The same for the same variables. The first two give all of them one sign, and the others mix signs."""
    variables = sorted(set().union(*(value.free_symbols for value in values)), key=str)
    is_steep = any(power.exp.free_symbols for value in values for power in value.atoms(sympy.Pow, sympy.exp))
    draw = random.Random(0)
    for number, size in enumerate(_SIZES_OF_POINTS if variables else (1,)):
        if is_steep and abs(size) > 3:
            return
        signs = [1 if number < 2 or index == 0 else draw.choice((1, -1)) for index in range(len(variables))]
        yield {
            variable: sympy.Float(sign * size * draw.uniform(0.3, 1), digits)
            for variable, sign in zip(variables, signs, strict=True)
        }


def _are_close(first: Any, second: Any, digits: int = DIGITS) -> bool:
    if not (first.is_number and second.is_number and first.is_finite and second.is_finite):
        return False
    return bool(abs(first - second) * 10 ** (digits * 2 // 3) <= max(abs(first), abs(second)))
