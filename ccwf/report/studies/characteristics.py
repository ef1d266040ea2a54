"""The output of `statistics` as a table of characteristics, with histograms and correlations."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from ..html import figures
from .exhibits import Exhibits, PaperFigure, PaperRow, PaperTable, Value
from .histogram import ShownHistogram, histogram_chart
from .wording import WITHHELD, count, percent, rounded

_CORRELATED = 20  # columns in the heat map, at most


class ShownColumn(Struct):
    """One column in one group of rows. It has `levels` or else the other figures, and None for what is withheld."""

    count: int | None = None
    missing: int | None = None
    mean: float | None = None
    std: float | None = None
    quantiles: dict[str, float | None] | None = None
    histogram: ShownHistogram | None = None
    levels: dict[str, int | None] | None = None


class ShownGroup(Struct):
    """The columns in all rows, or in those with one level of `by`."""

    rows: int | None
    columns: dict[str, ShownColumn]


class StatisticsOutput(ShownGroup):
    """What the report reads of the output of `statistics`."""

    correlations: dict[str, dict[str, float | None]] | None = None
    by: str | None = None
    groups: dict[str, ShownGroup] = {}


def statistics_exhibits(output: StatisticsOutput) -> Exhibits:
    groups: dict[str | None, ShownGroup] = {None: output}
    groups.update(output.groups.items())
    parts: list[PaperTable | PaperFigure] = [_characteristics(output)]
    parts += (
        PaperFigure(name, histogram_chart(each.histogram)) for name, each in output.columns.items() if each.histogram
    )
    files = {"characteristics.csv": list(_characteristics_file(groups))}
    if bins := list(_bins(groups)):
        files["histograms.csv"] = [["group", "column", "from", "below", "count"], *bins]
    correlations = output.correlations or {}
    if any(value is not None for x, row in correlations.items() for y, value in row.items() if x != y):
        parts.append(_correlations(correlations))
        files["correlations.csv"] = [["column", *correlations]]
        files["correlations.csv"] += ([name, *map(row.get, correlations)] for name, row in correlations.items())
    rows = "the rows" if output.rows is None else f"{output.rows:,} rows"
    return Exhibits(f"Characteristics of {rows}{f', by {output.by}' if output.by else ''}.", parts, files)


def _characteristics(output: StatisticsOutput) -> PaperTable:
    groups = [output, *output.groups.values()]
    rows = [PaperRow("rows", [count(group.rows) for group in groups])]
    for name, overall in output.columns.items():
        columns = [group.columns.get(name, ShownColumn()) for group in groups]
        if overall.levels is None:
            # A column gets the decimals that give its SD two or three digits.
            scale = next((3 * column.std for column in columns if column.std), None)
            rows.append(PaperRow(f"{name}, mean (SD)", [_mean(column, scale) for column in columns]))
            # In a skewed column the SD may be so large that its decimals would round the quartiles to 0.
            scale = min(filter(None, (scale, 10 * _spread_of_quartiles(overall))), default=None)
            rows.append(PaperRow("median [IQR]", [_median(column, scale) for column in columns], indented=True))
        else:
            rows.append(PaperRow(f"{name}, n (%)"))
            for level in _distinct(column.levels for column in columns):
                rows.append(PaperRow(level, [_share(_rows_with(level, each), each) for each in columns], indented=True))
            if any(map(_unlisted, columns)):
                rows.append(PaperRow("(other)", [_share(_unlisted(each), each) for each in columns], indented=True))
        if overall.missing != 0:
            rows.append(PaperRow("(missing)", [count(column.missing) for column in columns], indented=True))
    note = "Percentages leave out missing values. Medians and quartiles are estimated from counts in bins."
    if any(WITHHELD in cell for row in rows for cell in row.cells):
        note += f" A {WITHHELD} stands for a figure that is withheld, or has no rows."
    groups_head = [f"{output.by} {level}" if level[:1].isdigit() else level for level in output.groups]
    return PaperTable("Characteristics", ["", "overall", *groups_head], rows, note)


def _mean(column: ShownColumn, scale: float | None) -> str:
    return WITHHELD if column.mean is None else f"{rounded(column.mean, scale)} ({rounded(column.std, scale)})"


def _median(column: ShownColumn, scale: float | None) -> str:
    median, first, third = map((column.quantiles or {}).get, ("0.5", "0.25", "0.75"))
    if median is None:
        return WITHHELD
    return f"{rounded(median, scale)} [{rounded(first, scale)}, {rounded(third, scale)}]"


def _spread_of_quartiles(column: ShownColumn) -> float:
    first, third = map((column.quantiles or {}).get, ("0.25", "0.75"))
    return 0 if first is None or third is None else third - first


def _rows_with(level: str, column: ShownColumn) -> int | None:
    return (column.levels or {}).get(level)


def _unlisted(column: ShownColumn) -> int | None:
    """How many rows have a level that is too rare at each site to be named. None unless all other counts are shown."""
    counts = list((column.levels or {}).values())
    return None if column.count is None or None in counts else column.count - sum(filter(None, counts))


def _share(rows: int | None, column: ShownColumn) -> str:
    share = _percent(rows, column)
    return count(rows) if share is None else f"{count(rows)} ({percent(share)})"


def _percent(rows: int | None, column: ShownColumn) -> float | None:
    return 100 * rows / column.count if rows is not None and column.count else None


def _distinct(dicts: Iterable[Iterable[str] | None]) -> list[str]:
    return list(dict.fromkeys(key for each in dicts for key in each or ()))


def _characteristics_file(groups: dict[str | None, ShownGroup]) -> Iterator[list[Value]]:
    """A row for each column in each group, and one more for each of its levels."""
    shares = _distinct(column.quantiles for group in groups.values() for column in group.columns.values())
    quantiles = [f"quantile_{share}" for share in shares]
    yield ["group", "column", "level", "rows", "count", "percent", "missing", "mean", "std", *quantiles]
    for level_of_by, group in groups.items():
        for name, column in group.columns.items():
            numbers = [column.missing, column.mean, column.std, *map((column.quantiles or {}).get, shares)]
            yield [level_of_by, name, None, group.rows, column.count, None, *numbers]
            for level, rows in (column.levels or {}).items():
                yield [level_of_by, name, level, group.rows, rows, _percent(rows, column), *[None] * len(numbers)]


def _bins(groups: dict[str | None, ShownGroup]) -> Iterator[list[Value]]:
    for level_of_by, group in groups.items():
        for name, column in group.columns.items():
            for start, end, rows in column.histogram.bins() if column.histogram else ():
                yield [level_of_by, name, start, end, rows]


def _correlations(correlations: dict[str, dict[str, float | None]]) -> PaperFigure:
    names = list(correlations)[:_CORRELATED]
    chart = figures.matrix(names, names, [[correlations[row].get(column) for column in names] for row in names])
    trace = chart.data[0]
    trace |= {"zmin": -1, "zmax": 1, "colorscale": [[0, "#e08a4c"], [0.5, "#f6f6f6"], [1, "#4a96d2"]]}
    texts = [[WITHHELD if value is None else f"{value:z.2f}" for value in row] for row in trace["z"]]
    trace |= {"text": texts, "hoverinfo": "x+y+text", "texttemplate": "%{text}"}
    if any(None in row for row in trace["z"]):
        chart.note = f"A {WITHHELD} is withheld, or is of a constant column. "
    if len(names) < len(correlations):
        chart.note += f"The first {len(names)} of {len(correlations):,} columns."
    return PaperFigure("Correlations", chart, wide=True)
