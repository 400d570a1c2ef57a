"""Reads text whatever its encoding and line ends, and reads files of one prompt a line."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from verl_opd.data.records import MAX_RECORD_SIZE, Columns, Record, too_large_error
from verl_opd.errors import UserError
from verl_opd.releases import CHARDET

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_HEAD_BYTES = 4096
# Decoders work on blocks and cannot tell the line of a bad byte. So it becomes a lone surrogate, which valid text
# never has, and the code that counts lines reports it.
_UNDECODABLE = "\udcff"
codecs.register_error("verl_opd.mark", lambda error: (_UNDECODABLE, error.end))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32, gzipped or not. Every line end is read as a line feed."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as raw:
            yield io.TextIOWrapper(raw, encoding=_encoding(raw.peek(_HEAD_BYTES)[:_HEAD_BYTES]), errors="verl_opd.mark")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is whole and readable.") from error


def check_decoded(text: str, path: Path, first_line: int) -> None:
    position = text.find(_UNDECODABLE)
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise UserError(
            f"{path}, line {line}: the text is neither valid UTF-8 nor UTF-16, and guessing its encoding could garble "
            "it. Save the file as UTF-8, or convert it, for example with `iconv -f cp1252 -t utf-8`."
        )


def read_lines(path: Path) -> Iterator[str]:
    """Every line, with its line feed. A code fence around the whole file is read as two empty lines."""
    with open_text(path) as file:
        fenced = False
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_SIZE + 1), ""), start=1):
            if len(line) > MAX_RECORD_SIZE:
                raise too_large_error(f"{path}, line {number}")
            check_decoded(line, path, number)
            # Files joined with `cat` have byte-order marks in the middle; fixed-width exports pad with NUL.
            line = line.lstrip("\ufeff").replace("\0", "")
            if number == 1:
                fenced = line.startswith("```") and line.count("`") == 3
            yield "\n" if fenced and (number == 1 or line.rstrip() == "```") else line


def read_prompt_lines(path: Path, columns: Columns) -> Iterator[Record]:
    if columns != Columns():
        raise UserError(
            f"{path} is read as one prompt a line, so it has no columns for --prompt, --answer or --keep. "
            "Drop the option or, if the file is a table, rename it to end in .csv or .tsv."
        )
    first = True
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        if first:
            _refuse_structured(line.strip(), where)
            first = False
        yield Record(where, line, None, {})


def _refuse_structured(line: str, where: str) -> None:
    """Excel's "Unicode Text" is a table named .txt; read as prompts, it would hand the model its answers."""
    if line.startswith('{"') and line.endswith("}"):
        raise UserError(f"{where} looks like JSON, but .txt means one prompt a line. Rename the file to end in .jsonl.")
    for separator in "\t,;":
        cells = [cell.strip('" ') for cell in line.split(separator)]
        if Columns().has_prompt(cells) and (len(cells) == 1 or separator == "\t" or Columns().count_known(cells) > 1):
            raise UserError(
                f"{where} looks like the header of a table, but .txt means one prompt a line. "
                "Rename the file to end in .csv or .tsv."
            )


def _encoding(head: bytes) -> str:
    """Only Unicode's are candidates: a guess among the others could garble the text without an error."""
    if problem := CHARDET.problem(CHARDET.installed):
        raise UserError(problem)
    try:
        import chardet  # verl's images may lack it, and nothing else needs it
    except ImportError:
        raise UserError(f"Reading a text file needs chardet, which is not installed. {CHARDET.remedy}") from None
    return chardet.detect(head, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"] or "utf-8"
