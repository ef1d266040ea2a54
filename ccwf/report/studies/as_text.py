"""A study's main tables for the terminal."""

import textwrap
from collections.abc import Iterator

from ...console.tables import aligned, width_of
from ...console.text import label
from .exhibits import Exhibits, PaperTable
from .wording import first_few

_WIDTH = 100  # columns of a terminal
_ROWS = 40
_WITHHELD = 2  # that are named


def study_lines(workflow: str, exhibits: Exhibits) -> Iterator[str]:
    yield from _wrapped(f"{label(workflow)}: {label(exhibits.headline, 3 * _WIDTH)}")
    for part in exhibits.parts:
        if isinstance(part, PaperTable) and part.in_summary:
            yield from _lines(part)
    if withheld := [label(what, 60) for what, _ in exhibits.withheld]:
        yield from _wrapped(f"Withheld: {first_few(withheld, _WITHHELD)}. The report says why.")


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _lines(table: PaperTable) -> list[str]:
    """As many of the table's rows and columns as fit."""
    rows = [[label(title, 30) for title in table.head]]
    for row in table.rows[:_ROWS]:
        cells = ["  " * row.indented + label(row.name, 36), *map(label, row.cells)]
        rows.append(cells + [""] * (len(table.head) - len(cells)))
    while len(rows[0]) > 2 and width_of(rows) > _WIDTH:
        rows = [row[:-1] for row in rows]
    lines = aligned(rows, right=range(1, len(rows[0])))
    sizes = {"rows": (len(rows) - 1, len(table.rows)), "columns": (len(rows[0]) - 1, len(table.head) - 1)}
    if cut := [f"{shown} of {whole:,} {kind}" for kind, (shown, whole) in sizes.items() if shown < whole]:
        lines.append(f"Shown: {' and '.join(cut)}. The report has the rest.")
    return lines
