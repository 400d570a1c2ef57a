"""When two numbers are the same. math-verify compares by the difference, to which all tiny numbers are equal."""

from typing import Any

import sympy
from math_verify import grader

_DIGITS = 150
_DECIMALS, _ROUNDED_RATIO = 6, sympy.Rational(1, 10_000)
_BEYOND_WHOLE_FLOATS = 10**15

_stock_comparison = grader.sympy_numeric_eq


def compare_by_ratio() -> None:
    """math-verify has no option for it. Numbers inside sets, intervals, matrices and equations all pass this seam."""
    grader.sympy_numeric_eq = _numerically_equal


def _numerically_equal(gold: Any, answer: Any, float_rounding: int, numeric_precision: int) -> bool:
    is_rounded = gold.has(sympy.Float) or answer.has(sympy.Float)
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (gold, answer)):
        if not (gold.is_Matrix or answer.is_Matrix):
            gold, answer = _exact(gold).doit(), _exact(answer).doit()
        return bool(_stock_comparison(gold, answer, float_rounding, _DIGITS))
    gold, answer = _exact(gold).doit(), _exact(answer).doit()
    if gold == answer:
        return True
    if not is_rounded and gold.is_Rational and answer.is_Rational:
        return False
    gold, answer = gold.evalf(_DIGITS, chop=False), answer.evalf(_DIGITS, chop=False)
    if not (gold.is_finite and answer.is_finite):
        return False
    difference, size = abs(gold - answer), max(abs(gold), abs(answer))
    if not is_rounded:
        return bool(difference <= min(size, 1) / 10 ** (_DIGITS // 2))
    agree_in_decimals = gold.round(_DECIMALS) == answer.round(_DECIMALS)
    return bool(difference <= size * _ROUNDED_RATIO and (agree_in_decimals or size >= _BEYOND_WHOLE_FLOATS))


def _exact(expression: Any) -> Any:
    """8.7 is 87/10, and not the nearest binary fraction."""
    return expression.xreplace({number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)})
