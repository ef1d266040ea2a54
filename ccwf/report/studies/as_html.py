"""A study's section of the report."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from ...console.text import label
from ..html.markup import element, plot, side_by_side
from .as_csv import table_folder
from .exhibits import PaperFigure, PaperRow, PaperTable
from .forest import Forest
from .load import Studies

_ROWS = 400  # of a table
_FIGURES = 24  # side by side
_NAME = 100  # characters


def study_section(workflow: str, studies: Studies) -> Iterator[str]:
    """The pieces of HTML below the workflow's heading."""
    if not (exhibits := studies.shown.get(workflow)):
        yield element("p", studies.lacking[workflow])
        return
    yield element("p", label(exhibits.headline, 1000))
    for are_small, parts in groupby(exhibits.parts, lambda part: isinstance(part, PaperFigure) and not part.wide):
        pieces = [_table(part) if isinstance(part, PaperTable) else _figure(part) for part in parts]
        if are_small and len(pieces) > _FIGURES:
            pieces[_FIGURES:] = [element("p", f"The first {_FIGURES} of {len(pieces):,} figures.", "note")]
        yield f'<div class="small">{side_by_side(pieces)}</div>' if are_small else "".join(pieces)
    if exhibits.withheld:
        rows = [PaperRow(what, [why]) for what, why in exhibits.withheld]
        yield _table(PaperTable("Withheld", ["what", "why"], rows), "prose", limit=1000)
    folder = label(str(table_folder(Path(), workflow)), 300)
    yield element("p", f"In full precision, in {folder} beside this page: {', '.join(exhibits.files)}.", "note")


def _figure(figure: PaperFigure) -> str:
    drawing = plot(label(figure.title, _NAME), figure.chart)
    return f'<div class="wide">{drawing}</div>' if figure.wide else drawing


def _table(table: PaperTable, style: str = "", limit: int = _NAME) -> str:
    rows = table.rows[:_ROWS]
    note = table.note
    if len(rows) < len(table.rows):
        note += f" The first {_ROWS} of {len(table.rows):,} rows."
    head = [element("th", label(title, limit)) for title in table.head]
    lines = [_cells(row, len(head), limit) for row in rows]
    foot = ""
    if intervals := [row.interval for row in rows if row.interval]:
        forest = Forest(intervals, table.of_ratios)
        head.insert(1, '<th class="forest"></th>')
        for row, line in zip(rows, lines, strict=True):
            line.insert(1, f'<td class="forest">{forest.row(row.interval)}</td>')
        foot = f'<tfoot><tr><td></td><td class="forest">{forest.axis()}</td></tfoot>'
    body = f"<thead><tr>{''.join(head)}</thead><tbody><tr>{'<tr>'.join(map(''.join, lines))}</tbody>{foot}"
    title = element("h3", label(table.title, 2 * _NAME))
    return f'<div class="paper {style}">{title}<div><table>{body}</table></div>{element("p", note, "note")}</div>'


def _cells(row: PaperRow, columns: int, limit: int) -> list[str]:
    name = element("td", label(row.name, limit), "indented" if row.indented else "")
    cells = [element("td", label(cell, limit)) for cell in row.cells]
    return [name, *cells, *["<td></td>"] * (columns - 1 - len(cells))]
