"""Numbers, short enough for an axis or a table cell."""

import math


def short_number(value: float | None, digits: int = 3, abbreviate_from: float = 1e4) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "NaN"
    size = abs(value)
    if abbreviate_from <= size < 1e15:
        scale, suffix = next(unit for unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")) if size >= unit[0])
        text = short_number(value / scale, digits) + suffix
    elif 10**digits - 1 <= size < 1e4:
        text = f"{value:,.0f}"
    else:
        text = f"{value + 0.0:.{digits}g}"  # adding 0 turns -0 into 0
    return text.replace("-", "−")


def tick_label(value: float) -> str:
    """Ticks are round, so 2k loses nothing, and it matches the 10k beside it."""
    return short_number(value, digits=4, abbreviate_from=1e3)
