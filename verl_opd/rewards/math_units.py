"""Splits the unit off an answer. A unit that only one of two answers has is ignored, and two must not conflict."""

import re

from verl_opd.rewards.math_spelling import without_wrappers

PERCENT, DEGREES = "%", "deg"
_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "dm": "decimeter",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    DEGREES: "degree",
    "rad": "radian",
    "am": "a.m a.m.",
    "pm": "p.m p.m.",
    **dict.fromkeys(("day", "week", "month", "year", "cent", "dollar", "thousand", "million", "billion", "mph"), ""),
    PERCENT: "",
}
_KNOWN = {word + plural: unit for unit, words in _SPELLINGS.items() for word in words.split() for plural in ("", "s")}
_KNOWN |= {unit + plural: unit for unit in _SPELLINGS for plural in ("", "s")[: 1 + (len(unit) > 1)]}
_MAY_TOUCH = "|".join(word for word in _KNOWN if len(word) > 2 or word in ("mm", "cm", "km", "kg", "ft"))
_SHORT = "|".join([*(word for word in _KNOWN if len(word) == 2), "[kMG]?Hz|[kM]?eV|k[JWN]|k?Pa|mL|mol|[AP]M"])
_POWER = r"(?: *\^\{ *-?\d *\})?"
_MARKED = r"\\text\{(?:[^{}]|\{[^{}]*\})*\}|\^\\circ(?: *[CF]\b)?|\\%|\\Omega|\\mu *\\text\{\w+\}"
_WORD = rf"(?:{_MAY_TOUCH}|(?<= )(?:{_SHORT}|sq\.?|[a-z][aeiou][a-z]|[a-z]{{4,}}))(?![A-Za-z])|[^\x00-\u2fff]+"
_FIRST = rf"(?:{_MARKED}|(?<![A-Za-z\\])(?:{_WORD})){_POWER}"
_WITH_UNIT = re.compile(
    rf"(.*?(?:[\w)\]}}!]))( *{_FIRST}(?:(?: |/|-|\\cdot)*(?:{_MARKED}|[A-Za-z.]+(?![A-Za-z.])){_POWER})*)"
)
# After a formula, or without the space, a single letter is a variable.
_WITH_LETTER = re.compile(rf"((?:[-+\d., {{}}/^]|\\frac|\\sqrt|\\times)*[\d}}]) ((?:[msgh]|m/s){_POWER})")
_ENDS_IN_AN_ANGLE = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_POWER_IN_WORDS = re.compile(r"(square|sq\.?|cubic) (.*)")


def split_unit(text: str) -> tuple[str, str]:
    """The unit is empty if there is none."""
    split = _WITH_UNIT.fullmatch(text) or _WITH_LETTER.fullmatch(text)
    if not split or (r"\circ" in split[2] and _ENDS_IN_AN_ANGLE.search(split[1])):
        return text, ""
    unit = without_wrappers(split[2]).replace(r"^\circ", f"{DEGREES} ").replace(r"\%", PERCENT).lower().strip()
    if in_words := _POWER_IN_WORDS.fullmatch(unit):
        unit = f"{in_words[2]}^{{{3 if in_words[1] == 'cubic' else 2}}}"
    name, caret, power = unit.partition("^")
    return split[1], _KNOWN.get(name.strip(), name.strip()) + caret + power.replace(" ", "")


def conflict(first: str, second: str) -> bool:
    """Units that are not known here may be two names for one thing."""
    (name, _, power), (other_name, _, other_power) = first.partition("^"), second.partition("^")
    if name in _SPELLINGS and other_name in _SPELLINGS and name != other_name:
        return True
    return bool(name and name == other_name and power and other_power and power != other_power)
