"""Takes a plain answer apart into lists, relations, brackets and matrices, down to single formulas.

math-verify's parser would do so too, but it evaluates as it goes: it divides the terms of a ratio, drops repeats and
order, and keeps only the last side of a chain that it cannot read.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from verl_opd.rewards.math_spelling import without_wrappers


class Kind(Enum):
    LIST = auto()  # 1, 2 or 3
    SET = auto()  # \{1, 2\}
    RELATION = auto()  # x = 1, and 0 < x < 1
    UNION = auto()  # also a difference of sets
    RATIO = auto()
    BRACKETS = auto()  # a point, a vector or an interval
    MATRIX = auto()
    ROW = auto()  # of a matrix
    FORMULA = auto()  # also words


@dataclass(frozen=True)
class Shape:
    kind: Kind
    text: str
    parts: tuple["Shape", ...] = ()
    signs: tuple[str, ...] = ()  # between the parts; of BRACKETS, the two brackets


_END = r"(?![A-Za-z])"
_NESTING = r"(?P<opens>\\begin\{\w+\*?\}|\\\{|[(\[{])|(?P<closes>\\end\{\w+\*?\}|\\\}|[)\]}])|\\(?:[A-Za-z]+|.)"
_THOUSANDS = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\S)"
_ITEMS = r"[,;]? *\b(?:or|and)\b|[,;]"


def _separator(signs: str, skipped: str = "(?!)") -> re.Pattern[str]:
    return re.compile(f"{skipped}|(?P<sign>{signs})|{_NESTING}")


_BETWEEN_ITEMS = _separator(_ITEMS, skipped=_THOUSANDS)
_BETWEEN_ITEMS_IN_BRACKETS = _separator(_ITEMS)
_BETWEEN_GROUPS = _separator(r";(?! *(?:or|and)\b)")
_BETWEEN_ROWS, _BETWEEN_CELLS = _separator(r"\\\\"), _separator("&")
_BEFORE_CONDITION = re.compile(r" *[A-Za-z](?: *\\in *(?:\\mathbb\{R\}|R))? *(?:[|:]|\\mid)")
_LOOSEST_FIRST = (
    (Kind.RELATION, _separator(r"[=<>]|\\(?:[lgn]e|approx|in|notin|equiv|mod|to|subset(?:eq)?)" + _END)),
    (Kind.UNION, _separator(r"\\(?:cup|setminus)" + _END + r"|-(?= *\\\{)|(?<=[)\]]) *U(?= *[(\[])")),
    (Kind.RATIO, _separator(":")),
)
_ENCLOSED = re.compile(r"(\\begin\{matrix\}|\\\{|[(\[{])(.*?)(\\end\{matrix\}|\\\}|[)\]}])")
_PLUS_MINUS = re.compile(r"\\(pm|mp)" + _END)
_VARIABLE = re.compile(r"(?:[A-Za-z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{[^{}]*\})?")
_NO_PART_OF_A_NAME = re.compile(r"_\{(?:[^{}]|\{[^{}]*\})*\}|(?<=[A-Za-z}'])(?: *\^\{-1\})? *\([^()]*\)|\\[A-Za-z]+")
_OPERATION = re.compile(r"\\frac\{d.*\}\{d.*\}|d\w/d\w|\\(?:int|sum|prod|lim|det)(?![a-z]).*|\\Delta *\w|\|z\|")
_WORD = re.compile(r"(?=[A-Za-z]*[aeiouAEIOU])[A-Za-z]{3,}")
_COORDINATE = re.compile(r"(?:\\(?:bar|hat|overline)\{[xyz]\}|[xyz])'*(?: *_\{.*\})?(?: *\([^()]*\))?")


def shape_of(text: str, between_items: re.Pattern[str] = _BETWEEN_ITEMS) -> Shape:
    groups, signs = _split(text, _BETWEEN_GROUPS)
    if signs:
        return Shape(Kind.LIST, text, tuple(shape_of(group, between_items) for group in groups), tuple(signs))
    items, signs = _split(text, between_items)
    if len(items) > 1 or len(_with_each_sign(text)) > 1:
        return Shape(Kind.LIST, text, _listed(items), tuple(sign.strip(",; ") or "," for sign in signs))
    return _item(text.strip())


def is_variable(shape: Shape) -> bool:
    return shape.text != "e" and bool(_VARIABLE.fullmatch(shape.text))


def is_name(shape: Shape) -> bool:
    """Whether "this = 5" gives the answer 5, as x, f(2), AB and m+n do. x+y=5 is a line, and 2a=5 is no result."""
    if shape.kind is Kind.BRACKETS:
        return all(map(is_name, shape.parts))
    text = without_wrappers(shape.text)
    if shape.kind not in (Kind.FORMULA, Kind.RATIO) or text.startswith("-"):
        return False
    if is_variable(shape) or _COORDINATE.fullmatch(text) or _OPERATION.fullmatch(text):
        return True
    rest = _NO_PART_OF_A_NAME.sub(" ", text)
    if re.search(r"\\(?:ln|log|exp|sqrt|begin)", text) or re.search(r"[\dxyz^]", _WORD.sub("", rest)):
        return False
    return bool(re.search(r"[^\W\d]", rest) or re.search(r"\\(?:alpha|beta|theta|phi|lambda|max|min)", text))


def _item(text: str) -> Shape:
    for kind, separator in _LOOSEST_FIRST:
        parts, signs = _split(text, separator)
        if signs:
            return Shape(kind, text, tuple(map(_item, parts)), tuple(sign.strip() for sign in signs))
    enclosed = _ENCLOSED.fullmatch(text)
    if not (enclosed and _is_balanced(enclosed[2])):
        return Shape(Kind.FORMULA, text)
    opening, inside, closing = enclosed.groups()
    if opening.startswith(r"\begin"):
        return Shape(Kind.MATRIX, text, tuple(map(_row, _split(inside, _BETWEEN_ROWS)[0])))
    items = _split(inside, _BETWEEN_ITEMS_IN_BRACKETS)[0]
    if opening == r"\{" or (opening == "{" and len(items) > 1):
        return _set(text, inside, items)
    if len(items) > 1:
        return Shape(Kind.BRACKETS, text, tuple(map(_item, items)), (opening, closing))
    return Shape(Kind.FORMULA, text) if opening == "[" else _item(inside.strip())


def _row(text: str) -> Shape:
    return Shape(Kind.ROW, text, tuple(map(_item, _split(text, _BETWEEN_CELLS)[0])))


def _set(text: str, inside: str, items: list[str]) -> Shape:
    r"""\{x | x > 0\} says what x > 0 says."""
    if (bar := _BEFORE_CONDITION.match(inside)) and re.search(r"[=<>]|\\(?:[lgn]e|in)", inside):
        return shape_of(inside[bar.end() :], _BETWEEN_ITEMS_IN_BRACKETS)
    return Shape(Kind.SET, text, _listed(items))


def _listed(items: list[str]) -> tuple[Shape, ...]:
    return tuple(_item(each) for item in items for each in _with_each_sign(item))


def _with_each_sign(item: str) -> list[str]:
    """A set spells out its own members."""
    if r"\{" in item or not _PLUS_MINUS.search(item):
        return [item]
    return [_PLUS_MINUS.sub("+", item.replace(minus, "-")).strip() for minus in (r"\mp", r"\pm")]


def _split(text: str, separator: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """The parts and the signs between them, at those signs that no bracket encloses."""
    parts, signs, depth, start = [], [], 0, 0
    for token in separator.finditer(text):
        depth += (token.lastgroup == "opens") - (token.lastgroup == "closes")
        if token.lastgroup == "sign" and depth == 0:
            parts.append(text[start : token.start()].strip())
            signs.append(token[0])
            start = token.end()
    return [*parts, text[start:].strip()], signs


def _is_balanced(text: str) -> bool:
    depth = 0
    for token in re.finditer(_NESTING, text):
        depth += (token.lastgroup == "opens") - (token.lastgroup == "closes")
        if depth < 0:
            return False
    return depth == 0
