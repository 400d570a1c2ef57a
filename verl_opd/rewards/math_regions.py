"""The set of real numbers that an interval, an inequality, or several of them describe."""

from dataclasses import dataclass
from typing import Any

import sympy

from verl_opd.rewards.math_formulas import same_value, value_of
from verl_opd.rewards.math_shapes import Kind, Shape, is_name
from verl_opd.rewards.math_spelling import squeezed

ASCENDING = {"<": "<", r"\le": r"\le", ">": "<", r"\ge": r"\le"}
_REALS = sympy.Interval(-sympy.oo, sympy.oo)
_NAMED = dict.fromkeys((r"\mathbb{r}", r"\mathbbr", "r", "allrealnumbers", "allreals"), _REALS)
_NAMED |= dict.fromkeys((r"\emptyset", "nosolution", "nosolutions", "emptyset"), sympy.EmptySet)


class _NoRegion(Exception):
    pass


@dataclass(frozen=True)
class _Region:
    numbers: Any
    variables: frozenset[str] = frozenset()


def same_region(expected: Shape, answer: Shape) -> bool:
    if expected.signs == answer.signs == ("=",) and expected.parts[1].kind is answer.parts[1].kind is Kind.FORMULA:
        return False  # two plain equations, whose values have been compared
    try:
        gold, given = _region(expected), _region(answer)
    except _NoRegion:
        return False
    if len(gold.variables | given.variables) > 1:
        return False
    pieces, others = _pieces(gold.numbers), _pieces(given.numbers)
    return len(pieces) == len(others) and all(any(_same_piece(one, other) for other in others) for one in pieces)


def _region(shape: Shape) -> _Region:
    if shape.kind is Kind.RELATION:
        return _of_relation(shape)
    if shape.kind is Kind.BRACKETS and len(shape.parts) == 2:
        start, end = map(_bound, shape.parts)
        return _Region(_interval(start, end, shape.signs[0] == "(", shape.signs[1] == ")"))
    if shape.kind is Kind.SET:
        return _Region(sympy.FiniteSet(*map(_bound, shape.parts)))
    if shape.kind is Kind.UNION or (shape.kind is Kind.LIST and any(_is_a_condition(part) for part in shape.parts)):
        return _combined(shape)
    if (named := _NAMED.get(squeezed(shape.text).lower())) is not None and shape.text != "r":
        return _Region(named)
    raise _NoRegion


def _is_a_condition(shape: Shape) -> bool:
    return shape.kind is Kind.RELATION and set(shape.signs) != {"="}


def _combined(shape: Shape) -> _Region:
    """After a comma or "and", a part narrows those before it. One that shares nothing with them is a further case."""
    regions = [_region(part) for part in shape.parts]
    if len(shape.signs) != len(regions) - 1:  # ± has added parts
        signs = [shape.signs[0] if shape.signs else ","] * (len(regions) - 1)
    else:
        signs = list(shape.signs)
    numbers = regions[0].numbers
    for sign, region in zip(signs, regions[1:], strict=True):
        if sign in (r"\setminus", "-"):
            numbers -= region.numbers
        elif sign in (",", ";", "and") and (shared := numbers & region.numbers) != sympy.EmptySet:
            # A condition that adds nothing is the answer to another part of the question.
            if shared in (numbers, region.numbers) and _REALS not in (numbers, region.numbers):
                raise _NoRegion
            numbers = shared
        else:
            numbers |= region.numbers
    return _Region(numbers, frozenset().union(*(region.variables for region in regions)))


def _of_relation(shape: Shape) -> _Region:
    parts, signs = shape.parts, shape.signs
    if set(signs) <= {">", r"\ge"}:
        parts, signs = parts[::-1], tuple(ASCENDING[sign] for sign in reversed(signs))
    is_open = [sign == "<" for sign in signs]
    if set(signs) <= {"<", r"\le"}:
        if len(parts) == 3 and is_name(parts[1]):
            return _of(parts[1], _interval(_bound(parts[0]), _bound(parts[2]), *is_open))
        if len(parts) == 2 and is_name(shape.parts[0]) and parts[0] is shape.parts[0]:
            return _of(parts[0], _interval(-sympy.oo, _bound(parts[1]), True, is_open[0]))
        if len(parts) == 2 and is_name(parts[1]):
            return _of(parts[1], _interval(_bound(parts[0]), sympy.oo, is_open[0], True))
        if len(parts) == 2 and is_name(parts[0]):
            return _of(parts[0], _interval(-sympy.oo, _bound(parts[1]), True, is_open[0]))
        if len(parts) == 2 and parts[0].text.startswith("|"):
            return _of_distance(parts[0], _bound(parts[1]), is_open[0])
    elif len(parts) == 2 and is_name(parts[0]):
        if signs[0] in ("=", r"\ne") and parts[1].kind is Kind.FORMULA:
            point = sympy.FiniteSet(_bound(parts[1]))
            return _of(parts[0], point if signs[0] == "=" else _REALS - point)
        if signs[0] in ("=", r"\in", r"\notin"):
            numbers = _region(parts[1]).numbers
            return _of(parts[0], _REALS - numbers if signs[0] == r"\notin" else numbers)
    raise _NoRegion


def _of_distance(distance: Shape, radius: Any, is_open: bool) -> _Region:
    """|x - 1| < 2, which is how books give an interval of convergence."""
    value = _bound(distance)
    if not (isinstance(value, sympy.Abs) and len(value.free_symbols) == 1):
        raise _NoRegion
    (variable,) = value.free_symbols
    if not (centre := variable - value.args[0]).is_number:
        raise _NoRegion
    return _Region(_interval(centre - radius, centre + radius, is_open, is_open), frozenset([str(variable).lower()]))


def _of(variable: Shape, numbers: Any) -> _Region:
    return _Region(numbers, frozenset([squeezed(variable.text).lower()]))


def _bound(shape: Shape) -> Any:
    value = value_of(shape.text) if shape.kind is Kind.FORMULA else None
    if value is None or value.is_Matrix:
        raise _NoRegion
    return value.doit()


def _interval(start: Any, end: Any, starts_open: bool, ends_open: bool) -> Any:
    """(5, 2) is a point, and not the empty set."""
    try:
        interval = sympy.Interval(start, end, starts_open, ends_open)
    except (ValueError, TypeError):
        raise _NoRegion from None
    if interval == sympy.EmptySet:
        raise _NoRegion
    return interval


def _pieces(numbers: Any) -> list[Any]:
    parts = numbers.args if isinstance(numbers, sympy.Union) else [numbers]
    return [piece for part in parts for piece in (map(sympy.FiniteSet, part) if part.is_FiniteSet else [part])]


def _same_piece(one: Any, other: Any) -> bool:
    if one.is_Interval and other.is_Interval:
        return one.args[2:] == other.args[2:] and all(map(same_value, one.args[:2], other.args[:2]))
    if one.is_FiniteSet and other.is_FiniteSet:
        return same_value(*one, *other)
    return bool(one == other)
