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
    if decimals <= 7 and abs(value) < 1e12:
        return f"{value:z{separator(round(value, decimals))}.{decimals}f}"
    further = math.floor(math.log10(abs(value))) - math.floor(math.log10(size)) if 0 < size < abs(value) < 1e12 else 0
    return f"{value:.{min(_DIGITS + further, 15)}g}"


def separator(value: float) -> str:
    """The mark between a value's thousands. One of four digits has none, since it may be a year."""
    return "," if abs(value) >= 10_000 else ""


def percent(value: float) -> str:
    """To one decimal. Only none is 0.0%, and only all are 100.0%."""
    return "<0.1%" if 0 < value < 0.1 else ">99.9%" if 99.9 < value < 100 else f"{value:.1f}%"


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
    if p < 0.001:
        return "<0.001"
    decimals = 4 if 0.0495 <= p < 0.05 else 3 if p < 0.0995 else 2  # so that 0.0496 is seen to be under 0.05
    return f"{min(p, 0.0499) if decimals == 4 else p:.{decimals}f}"
