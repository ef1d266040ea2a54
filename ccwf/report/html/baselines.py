"""The parts of the HTML report that set training alone against training together."""

from collections.abc import Iterator
from dataclasses import replace
from html import escape
from typing import Any

from ...console.text import label
from ..baselines import ADD_EVALUATION, Entry, Gains, comparison, scores_alone, title_of_scores_alone
from ..recorded_result import RecordedResult
from .figures import Chart, all_alike
from .markup import ROWS, element, plot, side_by_side, table

_METRICS = 8
_COLOURS = {"gain": "#1b7f4b", "loss": "#c62828", "same": "#566070"}


def gains_section(result: RecordedResult) -> Iterator[str]:
    """A figure and a table of each site's gain or loss, for each metric."""
    if not (found := comparison(result)):
        return
    yield element("h2", "Gain by joining")
    yield element("p", f"{found.models} Both are scored on the same data. {' '.join(found.doubts)}")
    for gains in found.metrics[:_METRICS]:
        yield _figure_and_table(gains, gains.title, gains.tally())
        if gains.on_all_data:
            title = f"{label(gains.metric)} of the same models on all sites' data"
            yield _figure_and_table(replace(gains, sites=gains.on_all_data), title, gains.everywhere)


def _figure_and_table(gains: Gains, title: str, finding: str) -> str:
    head, *rows = gains.table()
    return side_by_side([plot(title, _figure(gains)), table(finding, head, rows)])


def alone_table(result: RecordedResult, workflow: Entry) -> str:
    """The model that stands for each site, if the workflow trained alone."""
    if "alone" not in workflow:
        return ""
    head, *rows = scores_alone(workflow, _METRICS)
    note = "In the figures below, each site's line is that of its own model."
    if len(result.sites) > 1 and not comparison(result):
        note += f" {ADD_EVALUATION}"
    return table(f"Alone: {title_of_scores_alone(workflow)}", head, rows, note=note)


def _figure(gains: Gains) -> Chart:
    """A row for each site, with a line from its score alone to its score together."""
    sites = gains.sites[:ROWS]
    places = list(range(len(sites)))
    data: list[dict[str, Any]] = []
    for place, row in enumerate(sites):
        if colour := _COLOURS.get(gains.verdict(row)):
            line = {"mode": "lines", "line": {"color": colour, "width": 4}, "showlegend": False, "hoverinfo": "skip"}
            data.append({"x": [row.alone, row.together], "y": [place, place], **line})
    for name, values, marker in (
        (
            "alone",
            [row.alone for row in sites],
            {"color": "white", "size": 14, "line": {"color": "#1c2430", "width": 2}},
        ),
        ("together", [row.together for row in sites], {"color": "#0072b2", "size": 10}),
    ):
        data.append(
            {"name": name, "x": values, "y": places, "mode": "markers", "marker": marker, "hoverinfo": "x+name"}
        )
    names = [escape(label(row.site, 24), quote=False) for row in sites]
    yaxis = {"tickvals": places, "ticktext": names, "range": [len(sites) - 0.5, -0.5], "zeroline": False}
    scores = (score for row in gains.sites for score in (row.alone, row.together))
    layout = {"yaxis": yaxis | {"automargin": True}, "height": 100 + 30 * len(sites)}
    return Chart(data, layout, sentence=all_alike(scores, "at every site, alone and together"))
