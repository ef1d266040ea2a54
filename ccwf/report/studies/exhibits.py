"""What is shown of one study, apart from the medium. Its names are as the output has them, and not yet escaped."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..html.figures import Chart

Value: TypeAlias = str | float | None
"""A cell of a CSV file: a name, a number, or None for what is withheld or does not apply."""


class ForestLine(NamedTuple):
    """An estimate and its confidence interval, as a forest plot draws them."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class PaperRow:
    """A row of a table, with its numbers rounded. One without cells is a heading for the `indented` rows below it."""

    name: str
    cells: list[str] = field(default_factory=list)
    indented: bool = False
    interval: ForestLine | None = None


@dataclass(frozen=True, slots=True)
class PaperTable:
    """A table for people to read. If a row has an `interval`, the page draws a forest plot beside it."""

    title: str
    head: list[str]
    rows: list[PaperRow]
    note: str = ""
    of_ratios: bool = False
    """Whether the intervals are logarithms, which the plot's axis is to label as ratios."""
    in_summary: bool = True


class PaperFigure(NamedTuple):
    """A chart with its title. A `wide` one takes the whole width of the page."""

    title: str
    chart: Chart
    wide: bool = False


@dataclass(frozen=True, slots=True)
class Exhibits:
    """A study's tables and figures, and the rows of its CSV files by the files' names."""

    headline: str
    parts: list[PaperTable | PaperFigure]
    files: dict[str, list[list[Value]]]
    withheld: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of what was withheld and why."""
