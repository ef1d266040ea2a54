"""Tables as plain text."""

import io
import shutil
import sys
from collections.abc import Container, Iterable, Sequence

from .text import label

_MAX_CELL = 2000  # characters
_GAP = 2  # spaces between columns
_UNLIMITED_WIDTH = 10_000


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The rows in aligned columns, safe for a terminal. A head of empty titles is left out, and None is shown as "-".

    Cells wrap on a terminal. Anywhere else a row is one line, so that other programs can read it.
    """
    cells = [["-" if cell is None else label(str(cell), _MAX_CELL) for cell in row] for row in rows]
    titles = [[title.upper() for title in head]] if any(head) else []
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return "\n".join(aligned([*titles, *cells], width=width))


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = (), width: int = _UNLIMITED_WIDTH) -> list[str]:
    """The lines of a table whose cells are safe for a terminal already. The columns in `right` are set flush right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, padding=(0, _GAP, 0, 0), show_header=False)
    for column in range(max(map(len, rows), default=0)):
        grid.add_column(justify="right" if column in right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=width, height=25, color_system=None, force_jupyter=False).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()] if rows else []


def width_of(rows: Sequence[Sequence[str]]) -> int:
    """The columns of a terminal that `aligned` needs for these rows. This is much quicker than laying them out."""
    from rich.cells import cell_len

    return sum(max(map(cell_len, column)) + _GAP for column in zip(*rows, strict=True)) - _GAP
