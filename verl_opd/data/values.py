"""Reads the value of one cell: as text, as a list that was saved as text, or as a final answer."""

import ast
import json
import math
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from verl_opd.data.json_file import WrittenNumber
from verl_opd.data.notes import Notes
from verl_opd.errors import UserError

# With a single backslash, JSON reads \boxed and \frac as a control character and some letters.
_SWALLOWED_LATEX = re.compile("\b[a-z]|\f(?:rac|orall)|\t(?:imes|ext|heta)\\b|\r(?:ight|ho)\\b")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,(?!\d{3}$)\d+")
_QUOTED = "|".join(rf"{quote}[^{quote}\\]*(?:\\.[^{quote}\\]*)*{quote}" for quote in "'\"")
# How NumPy's arrays print, where that is not Python. Quoted text is matched first, so that nothing in it changes.
_NUMPY_HABITS = re.compile(
    rf"""(?P<item>(?:{_QUOTED})(?P<text_follows>(?=\s+['"]))?|[}})](?P<item_follows>(?=\s+(?:\{{|array\()))?)"""
    r"|(?P<nan>\bnan\b)|\barray(?=\()|,\s*dtype=\w+"
)


def text_of(value: Any, where: str, notes: Notes, trim: bool = True) -> str:
    if not isinstance(value, str):
        if is_empty(value):
            return ""
        if isinstance(value, bytes):
            try:
                return text_of(value.decode(), where, notes, trim)
            except UnicodeDecodeError as error:
                raise UserError(f"{where}: the value is binary, not UTF-8 text. Choose another column.") from error
        return str(value).lower() if isinstance(value, bool) else str(value)
    if _SWALLOWED_LATEX.search(value):
        notes.add(r"value(s) have a control character where LaTeX was meant; in JSON write \\frac", where)
    text = unicodedata.normalize("NFC", plain(str(value))).replace("\r\n", "\n").replace("\0", "")
    text = text.strip() if trim else text
    if "\xa0" in text:
        notes.add("value(s) keep no-break spaces, which tokenize differently from plain ones", where)
    return text


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell


def plain(value: Any) -> Any:
    """The value as Arrow can store it: numbers are numbers again, and text that is not valid Unicode raises."""
    if isinstance(value, WrittenNumber):
        return json.loads(value)
    if isinstance(value, str):
        if not value.isascii():
            value.encode()
        return value
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def parsed(text: str) -> Any:
    """A cell holds a list as JSON or, when pandas wrote it, as Python prints it. Other text comes back as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(_NUMPY_HABITS.sub(_as_python, text.strip()))
    return text


def _as_python(habit: re.Match[str]) -> str:
    if habit["item"]:
        return habit["item"] + ("" if habit["text_follows"] is None and habit["item_follows"] is None else ",")
    return "None" if habit["nan"] else ""


def answer_of(answer: Any, where: str, notes: Notes) -> str | None:
    if isinstance(answer, dict) and "ground_truth" in answer:
        answer = answer["ground_truth"]
    if any(_SWALLOWED_LATEX.search(str(each)) for each in (answer if isinstance(answer, list) else [answer])):
        raise UserError(
            f"{where}: the answer {answer!r:.60} has a control character where LaTeX was meant, so nothing would "
            r"match it. In JSON, write two backslashes, as in \\frac."
        )
    if isinstance(answer, list) and len(answer) <= 1:
        answer = answer[0] if answer else None
    if isinstance(answer, list) and not any(isinstance(each, list | dict) for each in answer):
        accepted = list(dict.fromkeys(filter(None, (text_of(each, where, notes) for each in answer))))
        if len(accepted) < 2:
            return next(iter(accepted), None)
        notes.add("answer(s) are lists, any item of which scores; if all are needed, write one text", where)
        return json.dumps(accepted, ensure_ascii=False)
    if isinstance(answer, list | dict):
        raise UserError(
            f"{where}: the answer has several parts ({answer!s:.60}), and is no plain list of accepted answers. "
            "Write it as one text, or choose another column with --answer."
        )
    text = text_of(answer, where, notes)
    if _DECIMAL_COMMA.fullmatch(text):
        notes.add("answer(s) such as 7,25 are kept as written; for a decimal, write 7.25", where)
    return text or None
