"""The output of `statistics` with `epsilon`: each figure with its noise. Its counts are of its `unit`."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from .exhibits import Exhibits, PaperFigure, PaperRow, PaperTable, Value
from .histogram import ShownHistogram, histogram_chart
from .wording import WITHHELD, count, rounded


class ColumnNoise(Struct):
    """The standard deviation of the noise in each of a column's figures."""

    count: float
    missing: float
    mean: float | None = None
    std: float | None = None
    quantiles: dict[str, float | None] = {}
    histogram: float | None = None
    levels: float | None = None


class NoisyColumn(Struct):
    """One column in one group. It has `levels` or else the other figures, and None for what the noise drowns."""

    count: int
    missing: int
    noise: ColumnNoise
    mean: float | None = None
    std: float | None = None
    quantiles: dict[str, float | None] = {}
    histogram: ShownHistogram | None = None
    bounds: tuple[float, float] | None = None
    levels: dict[str, int] = {}


class NoisyGroup(Struct):
    """The columns in all patients, or in those with one level of `by`."""

    rows: int
    columns: dict[str, NoisyColumn]
    noise: dict[str, float]


class NoisyStatisticsOutput(NoisyGroup):
    """What the report reads of the output of `statistics` with `epsilon`."""

    epsilon: float
    unit: Literal["patient", "row"] = "patient"
    by: str | None = None
    groups: dict[str, NoisyGroup] = {}


def noisy_statistics_exhibits(output: NoisyStatisticsOutput) -> Exhibits:
    counted = f"{output.unit}s"
    parts: list[PaperTable | PaperFigure] = [_characteristics(output)]
    for name, column in output.columns.items():
        if column.histogram:
            chart = histogram_chart(column.histogram)
            chart.layout["yaxis"]["title"] = {"text": counted}
            chart.note += f" Each bar has noise of ± {_size(column.noise.histogram)}."
            parts.append(PaperFigure(name, chart))
    groups: dict[str | None, NoisyGroup] = {None: output}
    groups.update(output.groups.items())
    files = {"characteristics.csv": list(_characteristics_file(groups, counted))}
    if bins := list(_bins(groups)):
        files["histograms.csv"] = [["group", "column", "from", "below", "count", "noise"], *bins]
    by = f", by {output.by}" if output.by else ""
    headline = (
        f"Characteristics of about {output.rows:,} {counted}{by}, at epsilon {output.epsilon:g}. "
        "After each ± is the standard deviation of the noise that was added."
    )
    return Exhibits(headline, parts, files)


def _characteristics(output: NoisyStatisticsOutput) -> PaperTable:
    groups = [output, *output.groups.values()]
    rows = [PaperRow(f"{output.unit}s", [_count(group.rows, group.noise["rows"]) for group in groups])]
    for name, overall in output.columns.items():
        columns = [group.columns[name] for group in groups]
        if overall.bounds:
            rows.append(PaperRow(f"{name}, from {overall.bounds[0]:g} to {overall.bounds[1]:g}"))
            below = {
                "mean": [_estimate(each.mean, each.noise.mean) for each in columns],
                "SD": [_estimate(each.std, each.noise.std) for each in columns],
                "median": [_estimate(each.quantiles["0.5"], each.noise.quantiles["0.5"]) for each in columns],
            }
        else:
            rows.append(PaperRow(f"{name}, n"))
            below = {level: [_count(c.levels[level], c.noise.levels) for c in columns] for level in overall.levels}
        missing = ("(missing)", [_count(each.missing, each.noise.missing) for each in columns])
        rows += (PaperRow(figure, cells, indented=True) for figure, cells in (*below.items(), missing))
    note = (
        "About 19 figures in 20 are within twice their noise of the exact one. So counts do not add up, and a small "
        "one may well be 0. The noise is no confidence interval. A value beyond its column's bounds counts as "
        "the bound, and medians are estimated from the histograms."
    )
    if any(WITHHELD in row.cells for row in rows):
        note += f" A {WITHHELD} stands for a figure that would be mostly noise."
    groups_head = [f"{output.by} {level}" if level[:1].isdigit() else level for level in output.groups]
    return PaperTable("Characteristics", ["", "overall", *groups_head], rows, note)


def _count(patients: int, noise: float | None) -> str:
    return f"{count(patients)} ± {_size(noise)}"


def _estimate(value: float | None, noise: float | None) -> str:
    """Both to as many decimals as give the noise two digits."""
    return WITHHELD if value is None or noise is None else f"{rounded(value, 10 * noise)} ± {_size(noise)}"


def _size(noise: float | None) -> str:
    return rounded(noise, noise and 10 * noise)


def _characteristics_file(groups: dict[str | None, NoisyGroup], counted: str) -> Iterator[list[Value]]:
    """A row for each figure, so that each has its noise beside it."""
    yield ["group", "column", "level", "figure", "value", "noise"]
    for level_of_by, group in groups.items():
        yield [level_of_by, None, None, counted, group.rows, group.noise["rows"]]
        for name, column in group.columns.items():
            for figure in ("count", "missing", *(("mean", "std") if column.bounds else ())):
                yield [level_of_by, name, None, figure, getattr(column, figure), getattr(column.noise, figure)]
            for share, value in column.quantiles.items():
                yield [level_of_by, name, None, f"quantile_{share}", value, column.noise.quantiles[share]]
            for level, patients in column.levels.items():
                yield [level_of_by, name, level, "count", patients, column.noise.levels]


def _bins(groups: dict[str | None, NoisyGroup]) -> Iterator[list[Value]]:
    for level_of_by, group in groups.items():
        for name, column in group.columns.items():
            for start, end, patients in column.histogram.bins() if column.histogram else ():
                yield [level_of_by, name, start, end, patients, column.noise.histogram]
