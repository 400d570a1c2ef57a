"""Reads CSV and TSV. Every value stays text."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from verl_opd.data.records import MAX_RECORD_SIZE, Columns, Record, too_large_error
from verl_opd.data.text_file import read_lines
from verl_opd.errors import UserError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_SEARCH_LINES = 30
_SEVERAL_ROWS = "quoted value(s) run over lines that each look like a row; check for a stray double quote"


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read_delimited(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    lines = read_lines(path)
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top):
        return
    header = _find_header(top, columns, path)
    column_map = columns.table_column_map(header.names, f"{path}, line {header.line}")
    width = len(header.names)
    for where, cells in _rows(chain(top[header.line :], lines), header, path):
        # Files joined with `cat` repeat their header.
        if not "".join(cells).strip() or cells[:width] == header.names:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{where} has {len(cells)} field(s), but the header on line {header.line} has {width}. Give each row "
                f"every field, and put double quotes around a value that contains {header.separator!r} or a line break."
            )
        record = column_map.record(where, dict(zip(header.names, cells, strict=False)))
        if _may_be_several_rows(cells, header):
            if header.separator == "\t":  # a value seldom holds a tab, and most TSV files never quote
                raise UserError(
                    f"{where}: a double quote opens a value that runs on over what looks like further rows. If the "
                    'quote is text, put quotes around the whole value and write the one inside twice (""). '
                    "If the value does hold tabs and line breaks, save the file as CSV or JSON Lines."
                )
            record = record._replace(notes=(*record.notes, _SEVERAL_ROWS))
        yield record


def _may_be_several_rows(cells: list[str], header: _Header) -> bool:
    """Whether each line of the record has as many fields as the header, if quotes are taken for text."""
    lines = header.separator.join(cells).split("\n")
    return len(lines) > 1 and {line.count(header.separator) + 1 for line in lines} == {len(header.names)} != {1}


def _find_header(top: Sequence[str], columns: Columns, path: Path) -> _Header:
    """The line and separator that show the most wanted columns; titles and notes above it have fewer."""
    candidates = [
        _Header(number, separator, _header_cells(line, separator))
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    with_prompt = [candidate for candidate in candidates if columns.has_prompt(candidate.names)]
    if not with_prompt:
        likeliest = max(candidates, key=lambda candidate: (len(candidate.names) > 1, -candidate.line))
        error = columns.no_prompt_error(likeliest.names, f"{path}, line {likeliest.line}")
        raise UserError(f"{error} If the table has no header line, add one.")
    header = max(with_prompt, key=lambda candidate: (columns.count_known(candidate.names), -candidate.line))
    if header.separator not in top[header.line - 1]:
        # One column: a comma in a prompt separates nothing.
        return header._replace(separator=_NO_SEPARATOR)
    return header


def _header_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _rows(lines: Iterator[str], header: _Header, path: Path) -> Iterator[tuple[str, list[str]]]:
    # Without `strict`, a stray quote would silently swallow the rows after it.
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large_error(where) from error
            raise UserError(
                f"{where}: a value opens with a double quote and does not end with one ({error}). "
                'Put quotes around the whole value, and write each quote inside it twice ("").'
            ) from error
        if cells is None:
            return
        yield where, cells
