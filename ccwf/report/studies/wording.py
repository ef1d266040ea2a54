"""A study's numbers and lists, as a paper writes them."""

import math

from ..text import counted

WITHHELD = "–"  # noqa: RUF001 (an en dash, which no negative number begins with)
_DIGITS = 3  # significant ones


def rounded(value: float | None, scale: float | None = None) -> str:
    """The value to as many decimals as give `scale`, by default the value itself, three significant digits."""
    if value is None or math.isnan(value):
        return WITHHELD
    size = abs(scale or value)
    if not size or math.isinf(size):
        return f"{value:g}"
    decimals = max(0, _DIGITS - 1 - math.floor(math.log10(size)))
    return f"{value:z,.{decimals}f}" if decimals <= 7 and abs(value) < 1e12 else f"{value:.{_DIGITS}g}"


def count(value: float | None) -> str:
    return WITHHELD if value is None else f"{value:z,.0f}"


def first_few(phrases: list[str], limit: int) -> str:
    """Phrases that may hold commas, joined. Those beyond `limit` are only counted."""
    return "; ".join(phrases[:limit] + [f"and {len(phrases) - limit:,} more"] * (len(phrases) > limit))


def left_out(rows: int | None) -> str:
    """A sentence to append on the rows that a study could not use, if there are any."""
    if rows == 0:
        return ""
    return f" Left out as incomplete: {'a withheld number of rows' if rows is None else counted(rows, 'row')}."


def p_value(p: float | None) -> str:
    if p is None or math.isnan(p):
        return WITHHELD
    return "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"
