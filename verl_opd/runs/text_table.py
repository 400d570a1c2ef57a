"""A table with the sentences below it, as `eval` prints it and the report shows it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Its first two columns are names, and the others figures."""

    title: str
    caption: str
    headings: Sequence[str]
    rows: list[list[str]]
    notes: list[str]

    def as_text(self) -> str:
        lines = [*aligned(self.headings, self.rows), ""] if self.rows else []
        return "\n".join([f"{self.title}: {self.caption}", *lines, *self.notes]).rstrip()


def aligned(headings: Sequence[str], rows: list[list[str]]) -> list[str]:
    table = [list(headings), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = [str.ljust] * 2 + [str.rjust] * (len(headings) - 2)
    return [
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, cells, widths, strict=True))
        for cells in table
    ]
