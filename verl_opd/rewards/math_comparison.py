"""Whether a final answer says what the expected one says. It may take for ever, so only the graders import it.

- Numbers: exact ones must be equal, and 35% is both 35 and 0.35. A rounded decimal must be right in its last digit,
  within 0.01%, and have six places or be at least 1e15. Inside a longer formula, a decimal is exact.
- Formulas must agree for positive and negative values. `i` is imaginary. Case counts only if an answer has a letter in
  both cases. What math-verify cannot parse must be spelt as the data spells it.
- `x=5` and `f(2)=5` equal 5, but `x+y=5` does not. Two equations must be rearrangements or multiples of each other.
- Intervals are sets of numbers. Lists have a free order, except between semicolons, and keep their repeats.
- Points and matrices go entry by entry, with any brackets. `3:4:5` equals `6:8:10`, but 4:30 is not 2:15.
- A unit that only one answer has is ignored, and two must agree. In `6m`, the letter is a variable.
- Words match in any case, and `(B) 12` equals both B and 12. A hedge that the data's answer lacks scores 0.
- Of a sentence, what follows its last "is" counts, unless that holds several numbers.
"""

import re
from collections.abc import Sequence
from typing import Any

from sympy import oo

from verl_opd.rewards.math_formulas import constant_ratio, same_formula, same_value, value_of, worked_out
from verl_opd.rewards.math_numbers import Decimal
from verl_opd.rewards.math_regions import ASCENDING, same_region
from verl_opd.rewards.math_sentences import hedges, results_of
from verl_opd.rewards.math_shapes import Kind, Shape, is_name, shape_of
from verl_opd.rewards.math_spelling import plain, squeezed, without_wrappers
from verl_opd.rewards.math_units import PERCENT, conflict, split_unit

_APPROXIMATELY = r"\approx"
_EQUALITIES = {"=", _APPROXIMATELY}
_COLLECTIONS = (Kind.LIST, Kind.SET)
_WORDS = re.compile(
    r"\\text\{[^{}]*\}|[A-Z]{3,}|.*[^\x00-\u2fff].*|(?:[A-Za-z'-]+ )*[A-Za-z][a-z]{3,}(?: [A-Za-z'-]+)*"
)
_CHOICE = re.compile(r"(?:\\text\{ *\(([A-E])\) *\}|\(([A-E])\) |([A-E])[.)] )(.+)")
_IN_A_BASE = re.compile(r"([\dA-F]*\d[\dA-F]*(?:\.\d+)?) *_\{ *(?:\\text\{)?(\w+)\}? *\}")
_CLOCK = re.compile(r"\d\d?:[0-5]\d(?!\d)")
_LETTER = re.compile(r"\\(?:begin|end|mathbb)\{\w+\}|\\[A-Za-z]+|[A-Za-z]{4,}|\b(?:or|and)\b|[A-Za-z]")
_ARGUMENTS = re.compile(r"\([a-z,]+\)$")


def equivalent(expected: str, answer: str) -> bool:
    expected, answer = plain(expected), plain(answer)
    if not (expected and answer) or hedges(answer) - hedges(expected):
        return False
    if squeezed(expected) == squeezed(answer):
        return True
    expected, answer = results_of(expected, answer)
    return any(_same(shape_of(expected), shape_of(each)) for each in {answer, _in_the_case_of(expected, answer)})


def _in_the_case_of(expected: str, answer: str) -> str:
    """Letter case counts only where one of the two has a letter in both cases, as R/r has."""
    in_expected, in_answer = (
        {token for token in _LETTER.findall(text) if len(token) == 1} for text in (expected, answer)
    )
    if any(letter.swapcase() in letters for letters in (in_expected, in_answer) for letter in letters):
        return answer
    return _LETTER.sub(lambda token: token[0].swapcase() if token[0].swapcase() in in_expected else token[0], answer)


def _same(gold: Shape, given: Shape) -> bool:
    if squeezed(gold.text) == squeezed(given.text):
        return True
    kinds = {gold.kind, given.kind}
    if kinds == {Kind.FORMULA}:
        return _same_single(gold.text, given.text) or same_region(gold, given)
    return _same_parts(gold, given) or same_region(gold, given)


def _same_parts(gold: Shape, given: Shape) -> bool:
    kinds = {gold.kind, given.kind}
    if kinds == {Kind.RELATION}:
        return _same_relation(gold, given)
    if kinds & {*_COLLECTIONS}:
        return _same_collection(gold, given)
    if gold.kind is Kind.RELATION:
        return any(_same(value, given) for value in _stated_values(gold))
    if given.kind is Kind.RELATION:
        return (result := _result(given)) is not None and _same(gold, result)
    if Kind.RATIO in kinds:
        return _same_ratio(gold, given)
    if Kind.FORMULA in kinds:  # a multiple of a matrix, or a point with a unit
        return _same_single(gold.text, given.text)
    if kinds == {Kind.BRACKETS, Kind.MATRIX}:
        return _in_order(_coordinates(gold), _coordinates(given))
    if kinds == {Kind.UNION} and set(gold.signs + given.signs) == {r"\cup"}:
        return _in_any_order(gold.parts, given.parts)
    # Only two numbers in brackets may be an interval, where the kind of bracket counts.
    same_signs = gold.signs == given.signs or (gold.kind is Kind.BRACKETS and len(gold.parts) > 2)
    return len(kinds) == 1 and same_signs and _in_order(gold.parts, given.parts)


def _in_order(golds: Sequence[Shape], givens: Sequence[Shape]) -> bool:
    return len(golds) == len(givens) > 0 and all(map(_same, golds, givens))


def _in_any_order(golds: Sequence[Shape], givens: Sequence[Shape]) -> bool:
    if len(golds) != len(givens):
        return False
    left = list(givens)
    for gold in golds:
        if (match := next((given for given in left if _same(gold, given)), None)) is None:
            return False
        left.remove(match)
    return True


def _same_collection(gold: Shape, given: Shape) -> bool:
    if gold.kind not in _COLLECTIONS:
        if all(_same(gold, part) for part in given.parts):  # "1/2 or 0.5"
            return True
    elif given.kind not in _COLLECTIONS and all(_same(part, given) for part in gold.parts):
        return True
    if Kind.RELATION in (gold.kind, given.kind):
        gold, given = _spelt_out(gold), _spelt_out(given)
    if {gold.kind, given.kind} == {Kind.LIST, Kind.BRACKETS}:
        return _in_order(_coordinates(gold), _coordinates(given))
    if not {gold.kind, given.kind} <= {*_COLLECTIONS}:
        return False
    if _has_order(gold) and not (_names(gold) and _names(given)):
        return _in_order(gold.parts, given.parts)
    has_repeats = len(_distinct(gold)) < len(gold.parts)
    return _in_any_order(gold.parts, given.parts if has_repeats else _distinct(given))


def _distinct(listed: Shape) -> list[Shape]:
    return list({squeezed(part.text): part for part in listed.parts}.values())


def _has_order(listed: Shape) -> bool:
    """Solutions have none. The parts of a question, the values of several variables and a sequence have one."""
    has_parts = ";" in listed.signs and "=" not in listed.text
    return has_parts or len(set(_names(listed))) > 1 or r"\dots" in listed.text


def _names(listed: Shape) -> list[str]:
    """Nothing, unless each item has one."""
    return [squeezed(part.parts[0].text) for part in listed.parts] if all(map(_is_named, listed.parts)) else []


def _spelt_out(shape: Shape) -> Shape:
    r"""(x, y) = (1, 2) as x = 1, y = 2; and x \in \{1, 2\} as x = 1, x = 2."""
    if not _is_named(shape):
        return shape
    name, value = shape.parts[0], shape.parts[-1]
    if name.kind is value.kind is Kind.BRACKETS and len(name.parts) == len(value.parts):
        pairs = list(zip(name.parts, value.parts, strict=True))
    elif value.kind is Kind.SET:
        pairs = [(name, member) for member in value.parts]
    else:
        return value
    parts = (Shape(Kind.RELATION, f"{left.text}={right.text}", (left, right), ("=",)) for left, right in pairs)
    return Shape(Kind.LIST, shape.text, tuple(parts))


def _coordinates(shape: Shape) -> Sequence[Shape]:
    """Nothing, if it is no point or vector."""
    if shape.kind is Kind.MATRIX:
        is_vector = len(shape.parts) == 1 or all(len(row.parts) == 1 for row in shape.parts)
        return [cell for row in shape.parts for cell in row.parts] if is_vector else []
    if shape.kind is Kind.BRACKETS:
        return shape.parts if shape.signs == ("(", ")") or len(shape.parts) > 2 else []
    names = _names(shape)
    if "or" in shape.signs or len(set(names)) < len(names):
        return []
    is_alphabetical = names and (set(names) <= set("xyz") or set(names) <= set("abcd"))
    return sorted(shape.parts, key=lambda part: squeezed(part.text)) if is_alphabetical else shape.parts


def _is_named(shape: Shape) -> bool:
    is_equation = shape.kind is Kind.RELATION and set(shape.signs) <= {*_EQUALITIES, r"\in"}
    return is_equation and is_name(shape.parts[0])


def _stated_values(gold: Shape) -> Sequence[Shape]:
    """Each side that a right answer may repeat. A calculation's first side is often the question."""
    if _is_named(gold):
        return gold.parts[1:]
    if not _is_calculation(gold):
        return []
    return gold.parts if gold.signs[0] == _APPROXIMATELY else gold.parts[1:]


def _result(relation: Shape) -> Shape | None:
    """The 5 of x = 5, of 2 + 3 = 5 and of 5 ≈ 5.01. An equation such as x + y = 5 has none."""
    if _is_named(relation):
        parts, signs = relation.parts[1:], relation.signs[1:]
    elif _is_calculation(relation):
        parts, signs = relation.parts, relation.signs
        if signs[0] == "=" and not _same(*parts[:2]):
            return None
    else:
        return None
    return parts[signs.index(_APPROXIMATELY)] if _APPROXIMATELY in signs else parts[-1]


def _is_calculation(relation: Shape) -> bool:
    values = (value_of(split_unit(side.text)[0]) for side in relation.parts)
    return set(relation.signs) <= _EQUALITIES and all(each is not None and not each.free_symbols for each in values)


def _same_relation(gold: Shape, given: Shape) -> bool:
    if gold.signs == given.signs and len(gold.signs) > 1:
        return all(map(_same_side, ("=", *gold.signs), gold.parts, given.parts))
    if gold.signs == given.signs and all(map(_same_side, ("=", *gold.signs), gold.parts, given.parts)):
        return True
    is_about_the_same = _same_name(gold.parts[0], given.parts[0]) if _is_named(given) else _is_calculation(given)
    if _is_named(gold) and is_about_the_same:
        result = _result(given)
        return result is not None and any(_same(value, result) for value in gold.parts[1:])
    if {*gold.signs, *given.signs} <= ASCENDING.keys() and len(gold.signs) > 1:
        mirrored = all(_mirror(one, other) for one, other in zip(gold.signs, reversed(given.signs), strict=False))
        return mirrored and _in_order(gold.parts, given.parts[::-1])
    return len(gold.signs) == len(given.signs) == 1 and _are_rearranged(gold, given)


def _same_side(sign_before: str, gold: Shape, given: Shape) -> bool:
    """An approximation may have more digits or fewer, but no other ones."""
    one, other = (Decimal.read(split_unit(side.text)[0]) for side in (gold, given))
    if sign_before == _APPROXIMATELY and one and other:
        return bool(abs(one.value - other.value) <= max(one.place or 1, other.place or 1) / 2)
    return _same(gold, given)


def _same_name(gold: Shape, given: Shape) -> bool:
    """y is y(x)."""
    first, second = squeezed(gold.text), squeezed(given.text)
    return first in (second, _ARGUMENTS.sub("", second)) or second == _ARGUMENTS.sub("", first)


def _mirror(sign: str, other: str) -> bool:
    return sign != other and ASCENDING[sign] == ASCENDING[other]


def _are_rearranged(gold: Shape, given: Shape) -> bool:
    """With all terms on one side, one relation is a multiple of the other."""
    (sign,), (other,) = gold.signs, given.signs
    is_symmetric = sign == other and sign in ("=", r"\ne")
    if not (is_symmetric or ASCENDING.get(sign, "?") == ASCENDING.get(other)):
        return False
    if (is_symmetric or sign != other) and _in_order(gold.parts, given.parts[::-1]):
        return True
    sides = _values((*gold.parts, *given.parts))
    if not sides or any(side.is_Matrix for side in sides):
        return False
    first, second = worked_out(sides[0] - sides[1]), worked_out(sides[2] - sides[3])
    if not (first.free_symbols and second.free_symbols) or same_value(sides[0], sides[1]):
        return False
    if is_symmetric:
        numerators = (each.together().as_numer_denom()[0] for each in (first, second))
        return constant_ratio(first, second) is not None or constant_ratio(*numerators) is not None
    ratio = constant_ratio(first, second)
    return ratio is not None and ratio.is_real and bool(ratio > 0) == (sign == other)


def _values(shapes: Sequence[Shape]) -> list[Any]:
    """Nothing, unless each has one."""
    values = [value_of(shape.text) if shape.kind is Kind.FORMULA else None for shape in shapes]
    return [] if any(value is None for value in values) else values


def _same_ratio(gold: Shape, given: Shape) -> bool:
    """3:4:5 is 6:8:10, and 3:4 is 3/4. But 4:30 is not 2:15."""
    if gold.kind is given.kind:
        if _in_order(gold.parts, given.parts):
            return True
        if len(gold.parts) != len(given.parts) or (_CLOCK.match(gold.text) and _CLOCK.match(given.text)):
            return False
    first, second = ([*_values(each.parts)] or [*_values([each]), value_of("1")] for each in (gold, given))
    if len(first) != len(second) or len(first) < 2 or any(term == 0 or term.has(oo, -oo) for term in first + second):
        return False
    return all(same_value(one / first[0], other / second[0]) for one, other in zip(first, second, strict=True))


def _same_single(gold: str, given: str) -> bool:
    if _WORDS.fullmatch(gold) or _WORDS.fullmatch(given):  # as products of letters, anagrams would be equal
        if squeezed(gold).lower().strip("()") == squeezed(given).lower().strip("()"):
            return True
        if not re.search(r"\d", gold + given):
            return False
    if choice := _CHOICE.fullmatch(given):
        letter, rest = "".join(choice.groups("")[:3]), shape_of(choice[4].strip())
        if gold_choice := _CHOICE.fullmatch(gold):
            return letter == "".join(gold_choice.groups("")[:3]) and _same(shape_of(gold_choice[4].strip()), rest)
        return without_wrappers(gold).strip("()") == letter or _same(shape_of(gold), rest)
    if choice := _CHOICE.fullmatch(gold):
        letter = "".join(choice.groups("")[:3])
        return without_wrappers(given).strip("()") == letter or _same(shape_of(choice[4].strip()), shape_of(given))
    numerals = [_IN_A_BASE.fullmatch(text) for text in (gold, given)]
    if any(numerals):  # the question names the base, so an answer may leave it out
        digits = [numeral[1] if numeral else text for numeral, text in zip(numerals, (gold, given), strict=True)]
        return digits[0].lstrip("0") == digits[1].lstrip("0") and len({each[2] for each in numerals if each}) == 1
    return _same_quantity(gold, given)


def _same_quantity(gold: str, given: str) -> bool:
    (gold_value, gold_unit), (value, unit) = split_unit(gold), split_unit(given)
    if not (gold_unit or unit):
        return same_formula(gold, given)
    if conflict(gold_unit, unit):
        return False
    if _same(shape_of(gold_value), shape_of(value)):
        return True
    if (gold_unit == PERCENT) != (unit == PERCENT):  # data sets write the answer to "what percent" both ways
        percentage, share = (gold_value, value) if gold_unit == PERCENT else (value, gold_value)
        return same_formula(rf"\frac{{{percentage}}}{{100}}", share)
    return same_formula(gold, given)  # what looked like a unit may be a variable
