"""A histogram whose bins differ in width, and whose outer bins are open so that it shows no extreme value."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low
from typing import Any

from msgspec import Struct

from ..html.figures import Chart
from .axes import exact, spaced, ticks_at
from .wording import count

_AXIS_CHARACTERS = 26  # that fit along the axis on paper


class ShownHistogram(Struct):
    """Bin i has the values from `edges[i]` to below `edges[i + 1]`. None is an open end."""

    edges: list[float | None]
    counts: list[int]

    def bins(self) -> Iterator[tuple[float | None, float | None, int]]:
        return zip(self.edges[:-1], self.edges[1:], self.counts, strict=True)


def histogram_chart(histogram: ShownHistogram) -> Chart:
    """Bars whose areas are the counts. An open bin has no width of its own, so it is pale and of a usual width."""
    known = [edge for edge in histogram.edges if edge is not None]
    usual = median_low([end - start for start, end in pairwise(known)] or [1])
    drawn = [known[0] - usual, *known, known[-1] + usual]
    widths = [end - start for start, end in pairwise(drawn)]
    middles = [(start + end) / 2 for start, end in pairwise(drawn)]
    texts = [f"{_span(start, end)}: {count(n)}" for start, end, n in histogram.bins()]
    colors = ["#aacdea" if None in (start, end) else "#4a96d2" for start, end, _ in histogram.bins()]
    bars = {"type": "bar", "x": middles, "width": widths, "hovertext": texts, "hoverinfo": "text"}
    bars["y"] = [rows * usual / width for rows, width in zip(histogram.counts, widths, strict=True)]
    data: list[dict[str, Any]] = [bars | {"marker": {"color": colors, "line": {"color": "white", "width": 1}}}]
    note = f"The pale bars are {_span(None, known[0])}, and {_span(known[-1], None)}."
    ticks = spaced(known, drawn[-1] - drawn[0], max(len(exact(edge)) for edge in known), _AXIS_CHARACTERS)
    title = f"rows per {exact(usual)}" if len(known) > 1 else "rows"
    axes = {
        "xaxis": ticks_at(ticks) | {"zeroline": False},
        "yaxis": {"title": {"text": title}, "rangemode": "nonnegative"},
    }
    return Chart(data, axes | {"height": 190}, note)


def _span(start: float | None, end: float | None) -> str:
    if start is None:
        return "all" if end is None else f"under {exact(end)}"
    return f"{exact(start)} or more" if end is None else f"{exact(start)} to under {exact(end)}"
