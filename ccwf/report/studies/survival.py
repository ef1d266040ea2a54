"""The output of `kaplan_meier` as survival curves with bands and numbers at risk, and a table of the groups."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..html.figures import LINES, Chart
from .axes import exact, plot_label, spaced, ticks_at
from .exhibits import Exhibits, PaperFigure, PaperRow, PaperTable, Value
from .wording import WITHHELD, count, left_out, p_value, rounded

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5fc0", "#8c8c8c")
_AXIS_CHARACTERS = 38  # that fit along the axis on a phone
_CURVE_HEIGHT = 300  # pixels
_AXIS_HEIGHT = 70  # between the curves and the numbers at risk
_ROW_HEIGHT = 20  # of one group's numbers at risk


class ShownCurve(Struct):
    """One group. `time` has each interval's end, at which `survival` holds; `at_risk` is counted at its start."""

    time: Annotated[list[float], Meta(min_length=1)]
    at_risk: list[int]
    exposed: list[int]
    events: list[int]
    survival: list[float]
    low: list[float]
    high: list[float]

    @property
    def starts(self) -> list[float]:
        return [0, *self.time[:-1]]


class ShownLogRank(Struct):
    """The test of whether the groups' curves differ."""

    statistic: float
    df: int
    p: float
    groups: list[str] = []


class SurvivalOutput(Struct):
    """What the report reads of the output of `kaplan_meier`. A withheld curve is None."""

    groups: dict[str, ShownCurve | None]
    log_rank: ShownLogRank | None = None
    time: str = "time"
    by: str | None = None
    dropped: int | None = 0


def survival_exhibits(output: SurvivalOutput) -> Exhibits:
    curves = {name: curve for name, curve in output.groups.items() if curve}
    headline = f"Kaplan-Meier estimate of survival{f', by {output.by}' if output.by else ''}."
    headline += left_out(output.dropped)
    files = {"survival.csv": list(_survival_file(curves))}
    if test := output.log_rank:
        p = p_value(test.p)
        among = f" of {', '.join(test.groups)}" if 0 < len(test.groups) < len(output.groups) else ""
        headline += (
            f" Log-rank test{among}, stratified by site: chi-squared {rounded(test.statistic)} on {test.df} df, "
        )
        headline += f"p < {p[1:]}." if p.startswith("<") else f"p = {p}."
        files["log_rank.csv"] = [["statistic", "df", "p"], [test.statistic, test.df, test.p]]
    end = max((curve.time[-1] for curve in curves.values()), default=None)
    head = [output.by or "", "rows", "events" if end is None else f"events up to {exact(end)}", f"median {output.time}"]
    rows = [PaperRow(name, _totals(curve) if curve else [WITHHELD] * 3) for name, curve in output.groups.items()]
    note = "The median lies in the interval that is given: the first at whose end survival is a half or less."
    parts: list[PaperTable | PaperFigure] = (
        [PaperFigure("Survival", _chart(curves, output.time), wide=True)] if curves else []
    )
    return Exhibits(headline, [*parts, PaperTable("Groups", head, rows, note)], files)


def _totals(curve: ShownCurve) -> list[str]:
    intervals = zip(curve.starts, curve.time, curve.survival, strict=True)
    halved = (f"{exact(start)} to {exact(end)}" for start, end, share in intervals if share <= 0.5 + 1e-12)
    return [count(curve.at_risk[0]), count(sum(curve.events)), next(halved, "not reached")]


def _survival_file(curves: dict[str, ShownCurve]) -> Iterator[list[Value]]:
    yield ["group", "start", "time", "at_risk", "exposed", "events", "survival", "low", "high"]
    for name, curve in curves.items():
        counts, estimates = (curve.at_risk, curve.exposed, curve.events), (curve.survival, curve.low, curve.high)
        yield from ([name, *row] for row in zip(curve.starts, curve.time, *counts, *estimates, strict=True))


def _chart(curves: dict[str, ShownCurve], time: str) -> Chart:
    """The curves, and below their axis a second plot of text, whose rows are the groups' numbers at risk."""
    shown = dict(list(curves.items())[:LINES])
    end = max(curve.time[-1] for curve in shown.values()) or 1
    # A curve may have steps of its own. Numbers at risk stand where each curve that has not ended has a step.
    every_start = sorted({start for curve in shown.values() for start in curve.starts})
    starts = [time for time in every_start if all(time in c.starts or time >= c.time[-1] for c in shown.values())]
    texts = [*map(exact, starts), *(count(curve.at_risk[0]) for curve in shown.values())]
    ticks = spaced([*starts, end], end, max(map(len, texts)), _AXIS_CHARACTERS)
    counted_at = [time for time in ticks if time < end]
    data = []
    for row, ((name, curve), color) in enumerate(zip(shown.items(), _COLORS, strict=False)):
        data += [*_band_and_line(name, curve, color, end / 60), _at_risk(curve, counted_at, row, color)]
    table_height = _ROW_HEIGHT * len(shown)
    height = _CURVE_HEIGHT + _AXIS_HEIGHT + table_height
    xaxis = {
        "title": {"text": plot_label(time, 40), "standoff": 4},
        "range": [-end / 20, end * 1.03],
        "zeroline": False,
    }
    yaxis = {"title": {"text": "survival"}, "range": [0, 1.02], "tickformat": ".0%"}
    names = {"tickvals": list(range(len(shown))), "ticktext": [plot_label(name, 14) for name in shown]}
    plain = {"showgrid": False, "zeroline": False, "fixedrange": True, "automargin": True}
    heading = {"text": "<b>Number at risk</b>", "showarrow": False, "xanchor": "left", "yanchor": "bottom"}
    layout = {
        "height": height + 40,
        "margin": {"l": 36, "r": 8, "t": 32, "b": 8},
        "xaxis": xaxis | ticks_at(ticks),
        "yaxis": yaxis | {"domain": [1 - _CURVE_HEIGHT / height, 1]},
        "yaxis2": names | plain | {"domain": [0, table_height / height], "range": [len(shown) - 0.5, -0.5]},
        "annotations": [heading | {"xref": "paper", "yref": "paper", "x": 0, "y": table_height / height}],
    }
    note = "The bands are 95% confidence intervals. Events are counted in intervals, and a curve steps at their ends."
    if starts != every_start:
        note += " A curve with longer steps lags behind, so compare the curves at the marked times."
    if len(shown) < len(curves):
        note += f" The first {len(shown)} of {len(curves)} groups."
    return Chart(data, layout, note)


def _band_and_line(name: str, curve: ShownCurve, color: str, overhang: float) -> list[dict[str, Any]]:
    """The band goes on for `overhang` after the last step, at which it would else have no width."""
    steps = {"x": [0, *curve.time], "mode": "lines", "legendgroup": color}
    edge: dict[str, Any] = steps | {"x": [0, *curve.time, curve.time[-1] + overhang]}
    edge |= {"line": {"shape": "hv", "width": 0}, "showlegend": False, "hoverinfo": "skip"}
    line = {"line": {"shape": "hv", "color": color, "width": 2}, "name": plot_label(name), "yhoverformat": ".1%"}
    return [
        edge | {"y": [1, *curve.low, curve.low[-1]]},
        edge | {"y": [1, *curve.high, curve.high[-1]], "fill": "tonexty", "fillcolor": f"{color}26"},
        steps | line | {"y": [1, *curve.survival]},
    ]


def _at_risk(curve: ShownCurve, times: list[float], row: int, color: str) -> dict[str, Any]:
    at_start = dict(zip(curve.starts, curve.at_risk, strict=True))  # a curve ends where nobody is left
    text = {"text": [count(at_start.get(time, 0)) for time in times], "textfont": {"color": color}, "mode": "text"}
    return text | {"x": times, "y": [row] * len(times), "yaxis": "y2", "showlegend": False, "hoverinfo": "skip"}
