"""A row for each arm, for a terminal and for a spreadsheet."""

import csv
import io

from verl_opd.comparison.results import Arm, Comparison
from verl_opd.errors import printable
from verl_opd.report.formatting import short_number

HEADINGS = ("arm", "seeds", "step", "mean", "95% interval")
_WIDEST_NAME = 70  # a longer one gets a line of its own
_FORMULA_SIGNS = ("=", "+", "-", "@")


def cells(arm: Arm) -> tuple[str, ...]:
    span = " to ".join(short_number(end, 4) for end in arm.interval) if arm.interval else "needs 2 seeds"
    return f"{arm.rank}. {printable(arm.name)}", str(len(arm.seeds)), f"{arm.step:,}", short_number(arm.mean, 4), span


def as_text(comparison: Comparison) -> str:
    rows = [HEADINGS, *map(cells, comparison.arms)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    first = min(first, _WIDEST_NAME)

    def padded(name: str) -> str:
        return name.ljust(first) if len(name) <= first else f"{name}\n{' ' * first}"

    return "\n".join("  ".join([padded(name), *map(str.rjust, numbers, widths)]) for name, *numbers in rows)


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    text.write("arm,seeds,mean,low,high,step,metric,runs\r\n")
    # Every text is quoted, since a spreadsheet may also split at a semicolon.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        (
            _as_plain_text(arm.name),
            len(arm.seeds),
            arm.mean,
            *(arm.interval or ("", "")),
            arm.step,
            _as_plain_text(comparison.metric),
            _as_plain_text(", ".join(run.name for run in arm.runs)),
        )
        for arm in comparison.arms
    )
    return text.getvalue()


def _as_plain_text(text: str) -> str:
    """A spreadsheet would run what starts like a formula, quoted or not."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text
