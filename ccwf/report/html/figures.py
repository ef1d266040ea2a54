"""Plotly figures as plain values, each of a size that does not grow with the job. The browser draws them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, TypeAlias

from ...console.text import label
from ..text import counted, number

Series: TypeAlias = list[tuple[float, float | None]]
"""Pairs of round and value. None is a value that was not finite."""

LINES = 8  # at most, in one figure
_POINTS = 300  # at most, on one line
_COLUMNS = 60  # at most, in a bar chart or a heat map
_NAMED = 20  # series at most, in a sentence that stands for a figure
_INK = "#1c2430"
_BLUE = "#0072b2"
_RED = "#c62828"
_GREY = "#c3c9d2"
_COLORS = (_BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5fc0", _INK)
_SHADES = [[0, "#eaf2fa"], [1, "#4a96d2"]]


@dataclass(slots=True)
class Chart:
    """One figure: the traces and the layout that Plotly takes, and a note to print under it."""

    data: list[dict[str, Any]]
    layout: dict[str, Any] = field(default_factory=dict)
    note: str = ""
    """What the figure leaves out or merges."""
    sentence: str = ""
    """If nothing in the figure varies, all that it would show. This is then printed in its place."""


@dataclass(frozen=True, slots=True)
class Line:
    """One of the lines that `overlay` draws."""

    name: str
    series: Series
    color: int | None
    """Which of the LINES colours it has. With None it is grey, and stays out of the legend."""
    best: tuple[int, float] | None = None
    dash: str = "solid"
    """As Plotly names it."""


def curves(
    sites: Mapping[str, Series], overall: Series, best: tuple[int, float] | None = None, *, axis: str = "round"
) -> Chart:
    """Values over the rounds or steps: a line for each site or, for more than LINES sites, bands of quantiles."""
    bins = _Bins((x for series in (overall, *sites.values()) for x, _ in series), _POINTS, axis)
    lines = {site: bins.means(series) for site, series in sites.items()}
    note = bins.note
    if len(lines) <= LINES:
        gaps = dict.fromkeys(bins.means(overall))  # a line breaks where its site was absent
        data = [_line(_text(site), gaps | points, width=1.3) for site, points in sorted(lines.items())]
    else:
        columns = _grouped(pair for points in lines.values() for pair in points.items())
        data = _bands(columns)
        note = f"The bands span {len(lines):,} sites. {note}"
    if overall:
        data.append(_line("overall", bins.means(overall), width=2.5, color=_INK))
    if best:
        data.append(_marks(f"best: round {best[0]}", [best], "star", "#f5b400", 15))
    if lost := sum(y is None for series in sites.values() for _, y in series):
        note += f" Values that were not finite are left out: {lost:,}."
    named = [*sorted(sites.items()), *([("overall", overall)] if overall else [])]
    return Chart(data, {"xaxis": bins.axis}, note, unvarying(named, axis))


def overlay(lines: Sequence[Line]) -> Chart:
    """Lines of different runs over the rounds, each with a star at its best."""
    bins = _Bins((x for line in lines for x, _ in line.series), _POINTS)
    data = []
    for index, line in sorted(enumerate(lines), key=lambda pair: pair[1].color is not None):  # grey lies beneath
        name = _text(line.name, 60)
        color = _GREY if line.color is None else _COLORS[line.color]
        look = {"color": color, "width": 1 if line.color is None else 1.8, "dash": line.dash}
        group = {"legendgroup": str(index), "showlegend": False}  # a click in the legend hides the star too
        data.append(_line(name, bins.means(line.series), **look) | group | {"showlegend": line.color is not None})
        if line.best and line.color is not None:
            data.append(_marks(f"{name}, best: round {line.best[0]}", [line.best], "star", color, 12) | group)
    note = bins.note
    if lost := sum(y is None for line in lines for _, y in line.series):
        note += f" Values that were not finite are left out: {lost:,}."
    return Chart(data, {"xaxis": bins.axis, "height": 360, "hovermode": "closest"}, note)


def bars(stacked: Mapping[str, Series], line: tuple[str, Series] | None = None, *, whole: bool = False) -> Chart:
    """Stacked bars over the rounds, with an optional line. With `whole`, the scale shows whole numbers only."""
    bins = _Bins((x for series in stacked.values() for x, _ in series), _COLUMNS)
    parts = {name: bins.means(series) for name, series in stacked.items()}
    data = [{"type": "bar", "name": name, **_xy(points.items())} for name, points in parts.items()]
    top, note = _ceiling(
        [sum(ys) for ys in _grouped(pair for part in parts.values() for pair in part.items()).values()]
    )
    yaxis: dict[str, Any] = {"range": [0, top]} if note else {}
    if whole and top < 8:
        yaxis["dtick"] = 1
    if line:
        data.append(_line(line[0], bins.means(line[1]), width=1.5, color=_INK))
    layout = {"xaxis": bins.axis, "yaxis": yaxis, "barmode": "stack", "hovermode": "x unified"}
    return Chart(data, layout, bins.note + note, unvarying([*stacked.items(), *([line] if line else [])]))


def by_round(
    sites: Mapping[str, Series], rounds: Iterable[int], mark: str, marked: Mapping[str, list[int]], *, spans: bool
) -> Chart:
    """A heat map with a row per site, and a sign at the rounds that `marked` lists for it.

    With `spans`, a row's name is followed by the range of its counts, which a shade does not tell.
    """
    bins = _Bins(rounds, _COLUMNS)
    columns = sorted(set(bins.of.values()))
    rows = [bins.means(series) for series in sites.values()]
    top, note = _ceiling([max((row.get(x) or 0 for row in rows), default=0) for x in columns])
    figure = _heat(list(sites), [[row.get(x) for x in columns] for row in rows], x=columns, zmin=0, zmax=top or 1)
    if spans:
        names = figure.layout["yaxis"]["ticktext"]
        names[:] = [name + _span(series) for name, series in zip(names, sites.values(), strict=True)]
    if spots := sorted({(bins.of[x], y) for y, site in enumerate(sites) for x in marked.get(site, ())}):
        look = ("x", _RED, 8) if mark == "absent" else ("circle", "#f5b400", 6)
        figure.data.append(_marks(mark, spots, *look))
    figure.layout["xaxis"] = bins.axis | {"showgrid": False}
    figure.note = bins.note + note
    if not (mark == "absent" and spots):
        figure.sentence = unvarying(list(sites.items()))
    return figure


def matrix(rows: Sequence[str], columns: Sequence[str], values: list[list[float | None]]) -> Chart:
    """A heat map with named rows and columns. The cells show their values if there are few columns."""
    figure = _heat(rows, values, **({"texttemplate": "%{z:.3g}"} if len(columns) <= LINES else {}))
    figure.data[0]["textfont"] = {"color": _INK}
    figure.data[0]["text"] = [[f"{_text(row)} at {_text(column)}" for column in columns] for row in rows]
    figure.layout["xaxis"] = _names(columns)
    figure.layout["height"] += 40
    figure.sentence = all_alike((cell for row in values for cell in row), "for every model, at every site")
    return figure


def all_alike(values: Iterable[float | None], where: str) -> str:
    """A sentence with the value that all of them have, or "" if they differ."""
    return "" if (value := _only_value(values)) is None else f"It is {_plain(value)} {where}."


def unvarying(named: Sequence[tuple[str, Series]], axis: str = "round") -> str:
    """A sentence with the one value of each series, or "" if any series varies or has a gap.

    Different values in a single round keep their figure, which compares them.
    """
    values = []
    for _, series in named:
        if (value := _only_value(y for _, y in series)) is None:
            return ""
        values.append(value)
    spans = {frozenset(math.floor(x) for x, _ in series) for _, series in named}
    if len(spans) != 1:
        return ""
    (places,) = spans
    when = f"In each of {counted(len(places), axis)}" if len(places) > 1 else f"In {axis} {min(places):,}"
    if len(named) > LINES and len(set(values)) == 1:
        return f"{when}: {_plain(values[0])} at every site."
    if len(named) > _NAMED or (len(places) == 1 and len(set(values) - {0}) > 1):
        return ""
    facts = (f"{label(name)} {_plain(value)}" for (name, _), value in zip(named, values, strict=True))
    return f"{when}: {', '.join(facts)}."


def _only_value(values: Iterable[float | None]) -> float | None:
    """The value that all of them are, but for the rounding in a mean. None if they differ, or any is not finite."""
    first = None
    for value in values:
        if value is None or not math.isfinite(value):
            return None
        if first is None:
            first = value
        elif not math.isclose(value, first, rel_tol=1e-12):
            return None
    return first


def _plain(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) and abs(value) < 1e15 else number(value)


class _Bins:
    """Groups of neighbouring rounds, so that a figure has at most `limit` places. `of` gives each round's group."""

    def __init__(self, places: Iterable[float], limit: int, title: str = "round") -> None:
        ordered = sorted(set(places))
        size = math.ceil(len(ordered) / limit)
        self.of = {x: ordered[index - index % size] for index, x in enumerate(ordered)}
        self.note = f"Each {size:,} successive values are shown as their mean." if size > 1 else ""
        few = not ordered or ordered[-1] - ordered[0] < 8
        self.axis = {"title": {"text": title}, "tickformat": ",~f", "zeroline": False} | ({"dtick": 1} if few else {})

    def means(self, series: Series) -> dict[float, float | None]:
        groups = _grouped((self.of[x], y) for x, y in series)
        return {x: sum(y / len(ys) for y in ys) if ys else None for x, ys in groups.items()}


def _grouped(pairs: Iterable[tuple[float, float | None]]) -> dict[float, list[float]]:
    """The finite values at each place, in the order of the places."""
    groups: dict[float, list[float]] = {}
    for x, y in pairs:
        groups.setdefault(x, []).extend(() if y is None or math.isnan(y) else (y,))
    return dict(sorted(groups.items()))


def _span(series: Series) -> str:
    """The lowest and the highest count, as they follow a row's name."""
    counts = [y for _, y in series if y is not None]
    return f": {' to '.join(f'{end:,}' for end in sorted({min(counts), max(counts)}))}" if counts else ""


def _ceiling(heights: list[float]) -> tuple[float, str]:
    """The top of a scale, and a note if some values lie beyond it.

    Outliers are cut off, since a first round that loads the data would flatten all the others.
    """
    usual = sorted(heights)[int(0.9 * (len(heights) - 1))]
    top = max(heights)
    if top > 4 * usual > 0:
        return 2 * usual, f" A few rounds go beyond the scale, up to {top:.3g}."
    return top, ""


def _bands(columns: dict[float, list[float]]) -> list[dict[str, Any]]:
    """The traces for the range of all sites, the range of the middle 80%, and the median."""
    ranked = {x: sorted(ys) for x, ys in columns.items() if ys}

    def quantile(name: str, share: float, width: float = 0) -> dict[str, Any]:
        line = _line(name, {x: ys[round(share * (len(ys) - 1))] for x, ys in ranked.items()}, width=width, color=_BLUE)
        return line if width or len(ranked) == 1 else line | {"mode": "lines"}  # a band of one round is only its dots

    data = []
    for name, tail, color in (("all sites", 0, "#e1edf7"), ("middle 80%", 0.1, "#aacdea")):
        data.append(quantile(name, tail) | {"showlegend": False})
        data.append(quantile(name, 1 - tail) | {"fill": "tonexty", "fillcolor": color})
    return [*data, quantile("median", 0.5, width=1.5)]


def _line(name: str, points: Mapping[float, float | None], **line: object) -> dict[str, Any]:
    mode = "lines+markers" if len(points) <= 12 or None in points.values() else "lines"
    return {"name": name, "mode": mode, "line": line, "marker": {"size": 4}, **_xy(points.items())}


def _marks(name: str, spots: Collection[tuple[float, float]], symbol: str, color: str, size: int) -> dict[str, Any]:
    marker = {"symbol": symbol, "color": color, "size": size, "line": {"width": 0.6, "color": _INK}}
    return {"name": name, "mode": "markers", "marker": marker, "hoverinfo": "name", **_xy(spots)}


def _heat(rows: Sequence[str], values: list[list[float | None]], **more: object) -> Chart:
    trace = {"type": "heatmap", "z": values, "colorscale": _SHADES, "xgap": 1, "ygap": 1, "hoverongaps": False}
    trace |= {"colorbar": {"thickness": 8, "outlinewidth": 0, "xpad": 2}, "hoverinfo": "z+text"}
    yaxis = _names(rows, 24) | {"range": [len(rows) - 0.5, -0.5]}
    return Chart([trace | more], {"yaxis": yaxis, "height": max(290, 110 + 17 * len(rows))})


def _names(names: Sequence[str], limit: int = 16) -> dict[str, Any]:
    """An axis whose places are numbers, labelled with `names`.

    Given the names themselves, Plotly would read some as numbers or dates, and merge those that are shortened alike.
    """
    ticks = [_text(name, limit) for name in names]
    return {"tickvals": list(range(len(names))), "ticktext": ticks, "showgrid": False, "zeroline": False}


def _xy(pairs: Collection[tuple[float, float | None]]) -> dict[str, Any]:
    return {"x": [x for x, _ in pairs], "y": [y for _, y in pairs]}


def _text(name: str, limit: int = 18) -> str:
    """A name as a label: shortened, and escaped because Plotly reads tags and links in every label."""
    return escape(label(name, limit), quote=False)
