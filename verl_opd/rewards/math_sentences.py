"""Finds the result in an answer that is a sentence, or in a whole response, and the words that take a result back."""

import re

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

from verl_opd.rewards.math_spelling import without_wrappers

_HEDGE = re.compile(
    r"n't\b|(?<!\\)\b(?:not|cannot|never|neither|nor|except|unless|maybe|perhaps|possibly|probably|might|than|"
    r"at least|at most|between|wrong|incorrect)\b|"
    # These change the number beside them.
    r"\b(?:(?:minus|negative|twice|half of|root of)(?= \d)|(?<=\d )(?:squared|cubed|factorial)$)",
    re.IGNORECASE,
)
_SENTENCE = re.compile(
    r"\\text\{ *[A-Za-z]{2,}[^{}]*\} *(?![ _^(=<>]|$)|"
    r"(?:[a-z]{4,}|[A-Z][a-z]{2,}|(?i:it|so|we|he|the|she|one|all)|[A-Za-z](?= is ))"
    r"[.,:]? +(?![-+=<>^_] |[=<>^_]|or |and )"
)
_VERB = r"\b(?:is|are|be|equals|either)\b:?"
_EMPTY_LEAD_IN = re.compile(
    r"(?:(?:so|thus|hence|therefore),? )?(?:it|(?:the )?(?:final |correct )?(?:answer|result|solution|value)s?)"
    rf" ?(?:{_VERB}|:) *",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(rf".*(?:{_VERB}|[A-Za-z]:) *", re.IGNORECASE)
_FIRST_WORDS = re.compile(r"(?:[A-Za-z]{2,}[,.]? +)+")
_LAST_WORDS = re.compile(r"(?<=[\d)\]}])(?:[,.]? +(?!or |and )[A-Za-z]{2,}[,.]?| *\. +[A-Z]\w*) [A-Za-z,.' ]+$")
_OR = re.compile(r",? \bor\b ")
_HAS_MATHS = re.compile(r"[\d\\]")

_AS_WRITTEN = LatexExtractionConfig(normalization_config=NormalizationConfig(basic_latex=False, boxed="all"))


def hedges(text: str) -> set[str]:
    return {word.lower() for word in _HEDGE.findall(without_wrappers(text))}


def results_of(expected: str, answer: str) -> tuple[str, str]:
    """Both are plain. What leads up to the expected result is dropped only if it cannot be a part of it."""
    expected, answer = _without_empty_lead_in(expected), _without_empty_lead_in(answer)
    if _SENTENCE.match(expected):
        words = without_wrappers(expected)
        result = _result(words)
        says_more = _HAS_MATHS.search(words.rpartition(result)[0]) or not _HAS_MATHS.search(result)
        if says_more or hedges(words) or (_SENTENCE.match(answer) and not _LEAD_IN.match(words)):
            return expected, answer
        expected = result
    if _SENTENCE.match(answer) or " is " in answer:
        answer = " or ".join(map(_result, _OR.split(without_wrappers(answer))))
    return expected, answer


def found_in(response: str) -> str:
    """What math-verify takes for the result, as it was written; or the last line, which may be an answer in words."""
    configs = [ExprExtractionConfig(), _AS_WRITTEN]
    found = parse(response, configs, extraction_mode="first_match", parsing_timeout=None)
    if not (found and isinstance(found[-1], str)):
        return response.rpartition("\n")[2]
    is_percentage = isinstance(found[0], sympy.Basic) and found[0].has(sympy.UnevaluatedExpr) and "%" not in found[-1]
    return found[-1] + "%" * is_percentage


def _without_empty_lead_in(text: str) -> str:
    words = without_wrappers(text)
    lead_in = _EMPTY_LEAD_IN.match(words)
    return words[lead_in.end() :] if lead_in and lead_in.end() < len(words) else text


def _result(sentence: str) -> str:
    """Of "The sum of the 3 numbers is 42", what follows the verb. Of "She has 5 red apples", the number."""
    maths = [found.start() for found in _HAS_MATHS.finditer(sentence)]
    lead_in = _LEAD_IN.match(sentence, 0, maths[-1] if maths else len(sentence))
    rest = sentence[lead_in.end() :] if lead_in else sentence
    if not maths:
        return rest or sentence
    if _SENTENCE.match(rest) and (first_words := _FIRST_WORDS.match(rest)):
        rest = rest[first_words.end() :]
    return _LAST_WORDS.sub("", rest)
