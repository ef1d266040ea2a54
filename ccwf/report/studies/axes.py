"""What the charts of studies share: labels and ticks."""

from collections.abc import Sequence
from html import escape
from typing import Any

from ...console.text import label
from .wording import separator


def plot_label(name: str, limit: int = 24) -> str:
    """A name, shortened, and escaped because Plotly reads tags and links in every label."""
    return escape(label(name, limit), quote=False)


def spaced(places: Sequence[float], span: float, characters: int, line: int) -> list[float]:
    """Those of the rising `places` that have room for a label so long, on an axis with room for `line` characters."""
    least = span * (characters + 1) / line
    chosen: list[float] = []
    for place in places:
        if not chosen or place - chosen[-1] >= least:
            chosen.append(place)
    return chosen


def ticks_at(places: Sequence[float]) -> dict[str, Any]:
    return {"tickvals": list(places), "ticktext": [*map(exact, places)], "ticks": "outside", "tickangle": 0}


def exact(value: float) -> str:
    """The edge of a bin or an interval, without the noise of floating point."""
    return f"{value:{separator(value)}.10g}"
