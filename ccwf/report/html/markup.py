"""The pieces of the HTML report. They take plain text and escape it, so no other part of the report has to."""

from collections.abc import Iterable, Sequence
from html import escape

import msgspec

from ...console.text import printable
from ..paths import FILE_NAME
from .figures import Chart

ROWS = 20  # that a table or a heat map shows at most


def element(tag: str, text: object, style: str = "") -> str:
    start = f'{tag} class="{style}"' if style else tag
    return f"<{start}>{escape(printable(str(text)))}</{tag}>"


def table(
    title: str,
    head: Sequence[str],
    rows: Sequence[Sequence[object]],
    style: str = "",
    note: str = "",
    limit: int = ROWS,
) -> str:
    """A table of the first `limit` rows, or nothing if there are none. `style` names classes of page.css."""
    if not rows:
        return ""
    if len(rows) > limit:
        note += f" The first {limit} of {len(rows):,} rows; {FILE_NAME} has the rest."
    lines = ["".join(element("td", "-" if cell is None else cell) for cell in row) for row in rows[:limit]]
    header = "".join(element("th", name) for name in head)
    body = f"<thead><tr>{header}</thead><tr>{'<tr>'.join(lines)}"
    return f'<div class="table {style}">{element("h3", title)}<table>{body}</table>{element("p", note, "note")}</div>'


def plot(title: str, figure: Chart, note: str = "") -> str:
    """A figure, with its values as JSON for page.js to draw. One in which nothing varies is a sentence."""
    if figure.sentence:
        return f'<div class="unvarying">{element("h3", title)}{element("p", figure.sentence)}</div>'
    values = msgspec.json.encode({"data": figure.data, "layout": figure.layout}).decode().replace("<", r"\u003c")
    drawing = f'<div class="plot"></div><script type="application/json">{values}</script>'
    return f"<figure>{element('h3', title)}{drawing}{element('p', f'{note} {figure.note}', 'note')}</figure>"


def side_by_side(plots: Iterable[str]) -> str:
    return f'<div class="plots">{"".join(plots)}</div>'
