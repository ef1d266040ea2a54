"""A study's section of the report."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from ...console.text import label
from ..html.markup import element, plot, side_by_side, table
from .as_csv import table_folder
from .exhibits import PaperFigure, PaperRow, PaperTable
from .forest import Forest
from .load import Studies
from .wording import first_few

_ROWS = 1000  # of a table
_FIGURES = 24  # side by side
_WITHHELD = 50  # figures that are named for one reason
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
    yield _withheld(exhibits.withheld)
    folder = label(str(table_folder(Path(), workflow)), 300)
    yield element("p", f"In full precision, in {folder} beside report.html: {', '.join(exhibits.files)}.", "note")


def main_tables(workflow: str, studies: Studies) -> Iterator[str]:
    """The study's section without figures, for a page that compares runs."""
    if not (exhibits := studies.shown.get(workflow)):
        yield element("p", studies.lacking[workflow])
        return
    yield element("p", label(exhibits.headline, 1000))
    yield from (_table(part) for part in exhibits.parts if isinstance(part, PaperTable))


def _withheld(withheld: list[tuple[str, str]]) -> str:
    """Each reason once, with all that was withheld for it."""
    reasons: dict[str, list[str]] = {}
    for what, why in withheld:
        reasons.setdefault(why, []).append(label(what, 2 * _NAME))
    rows = [[why, first_few(figures, _WITHHELD)] for why, figures in reasons.items()]
    return table("Withheld", ["why", "what"], rows, "prose", limit=_ROWS)


def _figure(figure: PaperFigure) -> str:
    drawing = plot(label(figure.title, _NAME), figure.chart)
    return f'<div class="wide">{drawing}</div>' if figure.wide else drawing


def _table(paper: PaperTable) -> str:
    rows = paper.rows[:_ROWS]
    note = paper.note
    if len(rows) < len(paper.rows):
        note += f" The first {_ROWS:,} of {len(paper.rows):,} rows."
    head = [element("th", label(title, _NAME)) for title in paper.head]
    lines = [_cells(row, len(head)) for row in rows]
    foot = ""
    if intervals := [row.interval for row in rows if row.interval]:
        forest = Forest(intervals, paper.of_ratios)
        head.insert(1, '<th class="forest"></th>')
        for row, line in zip(rows, lines, strict=True):
            line.insert(1, f'<td class="forest">{forest.row(row.interval)}</td>')
        foot = f'<tfoot><tr><td></td><td class="forest">{forest.axis()}</td></tfoot>'
    body = f"<thead><tr>{''.join(head)}</thead><tbody><tr>{'<tr>'.join(map(''.join, lines))}</tbody>{foot}"
    title = element("h3", label(paper.title, 2 * _NAME))
    return f'<div class="paper">{title}<div><table>{body}</table></div>{element("p", note, "note")}</div>'


def _cells(row: PaperRow, columns: int) -> list[str]:
    name = element("td", label(row.name, _NAME), "indented" if row.indented else "")
    cells = [element("td", label(cell, _NAME)) for cell in row.cells]
    return [name, *cells, *["<td></td>"] * (columns - 1 - len(cells))]
