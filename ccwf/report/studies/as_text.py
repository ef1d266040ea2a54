"""A study's main tables for the terminal."""

from collections.abc import Iterator

from ...console.tables import aligned, width_of
from ...console.text import label
from .exhibits import Exhibits, PaperTable

_WIDTH = 100  # columns of a terminal
_ROWS = 40
_WITHHELD = 3


def study_lines(workflow: str, exhibits: Exhibits) -> Iterator[str]:
    yield f"{label(workflow)}: {label(exhibits.headline, 3 * _WIDTH)}"
    for part in exhibits.parts:
        if isinstance(part, PaperTable) and part.in_summary:
            yield from _lines(part)
    for what, why in exhibits.withheld[:_WITHHELD]:
        yield f"Withheld: {label(what, _WIDTH)} ({label(why, 2 * _WIDTH)})"
    if (more := len(exhibits.withheld) - _WITHHELD) > 0:
        yield f"The report lists {more:,} more that {'was' if more == 1 else 'were'} withheld."


def _lines(table: PaperTable) -> list[str]:
    """As many of the table's rows and columns as fit."""
    rows = [[label(title, 30) for title in table.head]]
    for row in table.rows[:_ROWS]:
        cells = ["  " * row.indented + label(row.name, 36), *map(label, row.cells)]
        rows.append(cells + [""] * (len(table.head) - len(cells)))
    while len(rows[0]) > 2 and width_of(rows) > _WIDTH:
        rows = [row[:-1] for row in rows]
    lines = aligned(rows, right=range(1, len(rows[0])))
    if len(rows[0]) < len(table.head) or len(table.rows) > _ROWS:
        part = f"{len(rows) - 1} of {len(table.rows):,} rows and {len(rows[0]) - 1} of {len(table.head) - 1} columns"
        lines.append(f"Shown: {part}. The report has the rest.")
    return lines
