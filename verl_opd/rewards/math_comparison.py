"""Whether a final answer says what the expected one says. It may take for ever, so only the graders import it."""

import re
from dataclasses import replace
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

# The typographic minus and apostrophe, the no-break space, and the full-width forms of ASCII.
_PLAIN_CHARACTERS = {0x2212: "-", 0x2019: "'", 0xA0: " "} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([+-]?\d{1,4})(?![\w.])")
_SIGNED_INTEGER_TIMES_E = re.compile(r"\de[+-][1-9]")  # in a longer formula, 2e-1 is Euler's number
_TIMES_A_POWER = re.compile(r"(?<=\d)\s*[x×·]\s*(?=10\^)")
_BARE_EXPONENT = re.compile(r"(?<=10\^)([+-]\d+|\d\d+)")
# Markdown's bold and a full stop, but not the dot of \right.
_DECORATION = re.compile(r"^\*\*|\*\*\.?$|(?<!\\right)(?<!\.)\.$")
_PERCENT_SIGN = re.compile(r"\\?%")
_BEFORE_IMAGINARY_UNIT = re.compile(r"(?<=\d)(?=i\b)")
_IDLE_SPACE = re.compile(r"(?<!\w)\s+|\s+(?!\w)")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+(?:\{[A-Za-z\s]*\})?")
_SENTENCE = re.compile(r"[A-Za-z]{2,}:?\s+(?:[A-Za-z]{2,}|\$|\\\(|-?\d)")
_WORDS = re.compile(r"(?:\\text\w*\{)?\s*([A-Za-z][a-z]{3,}(?: [A-Za-z]+)*)\s*\}?\.?")
_HEDGE = re.compile(
    r"n't\b|(?<!\\)\b(?:not|cannot|never|neither|nor|except|unless|maybe|perhaps|possibly|probably|might|than|"
    r"at least|at most|between|wrong|incorrect)\b",
    re.IGNORECASE,
)
_OR = re.compile(r",?\s*(?:\\text\w*\{\s*or\s*\}|\bor\b)\s*")
_LEAD_IN = re.compile(r"^.*(?:\b(?:is|are|be|equals|either)\b|[A-Za-z]:)\s*", re.IGNORECASE | re.DOTALL)
_CALCULATION = re.compile(r"^[-+*/^().\d\s]+=\s*")
_WORD_AFTER_RESULT = re.compile(r"[\d$)],?\s+[A-Za-z]{2,}")
_FORMULA_OR_NUMBER = re.compile(r"\$[^$]+\$|\\\(.+?\\\)|\d+(?:[.,/]\d+)*")
_LAST_LETTER = re.compile(r"[\d}](\s*)([A-Za-z])\$?$")

_WITH_UNITS = LatexExtractionConfig()
_WITHOUT_UNITS = replace(_WITH_UNITS, normalization_config=replace(_WITH_UNITS.normalization_config, units=False))


def equivalent(expected: str, answer: str) -> bool:
    expected, answer = _plain(expected), _plain(answer)
    if _IDLE_SPACE.sub("", expected) == _IDLE_SPACE.sub("", answer):
        return True
    if _hedges(answer) - _hedges(expected):
        return False
    # As formulas, words are products of letters, and anagrams would be equal.
    expected_words, answer_words = _WORDS.fullmatch(expected), _WORDS.fullmatch(answer)
    if expected_words and answer_words:
        return expected_words[1].lower() == answer_words[1].lower()
    expected, answer = _without_lead_in(expected), _without_lead_in(answer)
    if len(alternatives := _OR.split(answer)) > 1 and all(_same(expected, each) for each in alternatives):
        return True  # "1/2 or 0.5"
    return _same(expected, answer)


def found_anywhere(expected: str, response: str) -> bool:
    """As NeMo-RL grades: whatever math-verify itself takes for the response's result."""
    gold = parse(rf"\boxed{{{expected}}}", [_WITH_UNITS], parsing_timeout=None)
    found = parse(response, [ExprExtractionConfig(), _WITH_UNITS], parsing_timeout=None)
    return bool(verify(gold, found, timeout_seconds=None))


def _plain(text: str) -> str:
    text = _DECORATION.sub("", text.translate(_PLAIN_CHARACTERS))
    # math-verify cannot parse a percent sign in a box, and data sets write the answer to "what percent" both ways.
    text = _PERCENT_SIGN.sub("", text)
    text = _BEFORE_IMAGINARY_UNIT.sub(" ", text)  # or math-verify would take the i of 2i for a real variable

    def as_power(number: re.Match[str]) -> str:  # as LaTeX, 4.5e33 would be 4.5 × e × 33
        is_euler = _SIGNED_INTEGER_TIMES_E.fullmatch(number[0]) and number[0] != text.strip("+-$ ")
        return number[0] if is_euler else rf"{number[1].rstrip('.')} \times 10^{{{int(number[2])}}}"

    return _BARE_EXPONENT.sub(r"{\1}", _TIMES_A_POWER.sub(r" \\times ", _E_NOTATION.sub(as_power, text)))


def _hedges(text: str) -> set[str]:
    return {word.lower() for word in _HEDGE.findall(text)}


def _is_sentence(text: str) -> bool:
    return bool(_SENTENCE.match(_LATEX_COMMAND.sub("#", text)))


def _without_lead_in(text: str) -> str:
    """Of "The sum of the 3 numbers is 42", only what follows the verb. Each alternative keeps its own result."""
    if not _is_sentence(text):
        return text
    return r" \text{ or } ".join(map(_result_part, _OR.split(text)))


def _result_part(sentence: str) -> str:
    rest = _CALCULATION.sub("", _LEAD_IN.sub("", sentence))
    if not rest or (_FORMULA_OR_NUMBER.search(sentence) and not _FORMULA_OR_NUMBER.search(rest)):
        return sentence
    # "12 ways to do it" is still a sentence, and not a product of letters.
    return f"It is {rest}" if _WORD_AFTER_RESULT.search(rest) and _has_one_result(rest) else rest


def _has_one_result(text: str) -> bool:
    return len(set(_FORMULA_OR_NUMBER.findall(text))) <= 1


def _same(expected: str, answer: str) -> bool:
    # math-verify drops a last letter that could be a unit. In 6m it is a variable, and 6 m is never 6 s.
    endings = [ending for text in (expected, answer) if (ending := _LAST_LETTER.search(text))]
    has_variable = any(not ending[1] for ending in endings) or len({ending[2] for ending in endings}) > 1
    readings = [_WITHOUT_UNITS] if has_variable else [_WITH_UNITS, _WITHOUT_UNITS] if endings else [_WITH_UNITS]
    return any(verify(_parsed(expected, each), _parsed(answer, each), timeout_seconds=None) for each in readings)


def _parsed(text: str, reading: LatexExtractionConfig) -> list[Any]:
    """math-verify finds the result in a sentence, but would take the last of several. Anything else is one formula."""
    configs = [reading, ExprExtractionConfig()]
    is_plain_sentence = _is_sentence(text) and _has_one_result(text)
    return (is_plain_sentence and parse(text, configs, parsing_timeout=None)) or parse(
        rf"\boxed{{{text}}}", [reading], parsing_timeout=None
    )
