"""The workflow `statistics`: the table of characteristics, with histograms and correlations."""

from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any, Literal

import numpy as np

import ccwf

from ..floor import shown
from ..private.workflow import FUNCTION, StatedColumns, describe_privately
from ..study import Study, StudyClient
from ..variables import ColumnKind, Schema, Variable, same_column
from . import site_rows
from .conduct import conduct
from .correlations import MAX_COLUMNS, correlate
from .numeric_column import SMALL_COUNT, Described, Figures, describe_numbers, no_numbers
from .site_rows import Scope
from .steps import Floor, Question, Steps, together, total
from .suppression import suppress


class Description:
    """The procedure that makes the output of `statistics`."""

    def __init__(self, floor: Floor, schema: Schema, by: str | None) -> None:
        self.withheld: list[tuple[str, str]] = []
        """What is withheld, and why."""
        self._floor, self._schema, self._by = floor, schema, by
        self._columns = [name for name in schema.columns if name != by]
        self._levels = schema.levels[by] if by else ()

    def make(self) -> Steps[dict[str, Any]]:
        scope, hides_overall = yield from self._divide()
        sizes = (yield from total(Question(site_rows.rows, (scope,)))).tolist()
        rows: dict[int | None, int] = {None: sum(sizes), **dict(enumerate(sizes[: len(scope["levels"])]))}
        found = yield from together(
            self._count_levels(scope, name, rows)
            if name in self._schema.levels
            else describe_numbers(self._floor, scope, name, rows)
            for name in self._columns
        )
        described = dict(zip(self._columns, found, strict=True))
        numeric = {name: column for name, column in described.items() if name not in self._schema.levels}
        correlations: dict[str, dict[str, float | None]] = {name: dict.fromkeys(numeric) for name in numeric}
        if hides_overall:
            why = f"less the groups, they would show the fewer than min_cell rows that are in no group of {self._by}"
            output = self._nothing("the figures of all rows together", why)
        else:
            output = self._part(described, None, rows[None], "")
            for (x, y), value in (yield from self._correlate(numeric)).items():
                correlations[x][y] = value
        output["correlations"] = correlations
        if self._by:
            output.update(by=self._by, groups={})
            for code, level in enumerate(self._levels):
                if code in scope["levels"]:
                    group = scope["levels"].index(code)
                    output["groups"][level] = self._part(described, group, rows[group], f" where {self._by} is {level}")
                else:
                    why = "it has fewer rows than min_cell"
                    output["groups"][level] = self._nothing(f"the group where {self._by} is {level}", why)
        return output

    def _divide(self) -> Steps[tuple[Scope, bool]]:
        """Small groups join the rows that have no group. Returns also whether these, together, are still too few."""
        floor = self._floor
        scope = Scope(by=self._by, levels=list(range(len(self._levels))), has_rest=True, needs=[])
        if not self._by:
            return scope, False
        sizes = yield from floor.counts(Question(site_rows.rows, (scope,)))
        levels = np.flatnonzero(~(yield from floor.anywhere(floor.is_small(sizes[:-1])))).tolist()
        is_rest_small = bool((yield from floor.anywhere(floor.is_small(np.delete(sizes, levels).sum()))))
        return Scope(by=self._by, levels=levels, has_rest=not is_rest_small, needs=[]), is_rest_small

    def _count_levels(self, scope: Scope, name: str, rows: dict[int | None, int]) -> Steps[Described]:
        table = yield from self._floor.counts(Question(site_rows.level_counts, (scope, name)))
        counts = yield from suppress(self._floor, table)
        figures = {}
        for part, size in rows.items():
            line = counts.overall if part is None else counts.strata[part]
            *cells, unlisted, count = shown(line)
            levels = dict(zip(self._schema.levels[name], cells, strict=True))
            figures[part] = Figures({"count": count, "missing": None if count is None else size - count})
            figures[part].shown["levels"] = levels
            if hidden := [level for level, count in levels.items() if count is None]:
                figures[part].withheld[f"{'counts' if hidden[1:] else 'count'} of {', '.join(hidden)}"] = SMALL_COUNT
            if count is None:
                figures[part].withheld["count and missing"] = SMALL_COUNT
            if part is None and unlisted != 0:
                why = "no site holds them min_cell times. To count them, name all levels under categorical"
                figures[part].withheld["further levels, if any,"] = why
        return Described(figures)

    def _correlate(self, numeric: dict[str, Described]) -> Steps[dict[tuple[str, str], float]]:
        if len(numeric) > MAX_COLUMNS:
            self.withheld.append(("all correlations", f"they are found for at most {MAX_COLUMNS} columns of numbers"))
            return {}
        found = yield from correlate(self._floor, numeric)
        for name, column in numeric.items():
            if len(numeric) > 1 and column.figures[None].withheld and column.figures[None].shown["std"] is None:
                self.withheld.append((f"the correlations of {name}", "its std is withheld"))
        partners: dict[tuple[str, str], list[str]] = {}
        for pair in combinations(numeric, 2):
            if pair in found.withheld:
                partners.setdefault((pair[0], found.withheld[pair]), []).append(pair[1])
        self.withheld += [(f"the correlation of {x} with {', '.join(ys)}", why) for (x, why), ys in partners.items()]
        return found.values

    def _part(self, described: dict[str, Described], part: int | None, rows: int, where: str) -> dict[str, Any]:
        for name, column in described.items():
            reasons = column.figures[part].withheld
            self.withheld += [(f"the {figure} in {name}{where}", why) for figure, why in reasons.items()]
        return {"rows": rows, "columns": {name: column.figures[part].shown for name, column in described.items()}}

    def _nothing(self, what: str, why: str) -> dict[str, Any]:
        """The shape of `_part`, with everything withheld."""
        self.withheld.append((what, why))
        levels = self._schema.levels
        columns = {
            name: {"count": None, "missing": None, "levels": dict.fromkeys(levels[name])}
            if name in levels
            else no_numbers()
            for name in self._columns
        }
        return {"rows": None, "columns": columns}


class StatisticsClient(StudyClient):
    """Takes part in the sums of a `Description`."""

    settings: "Statistics"

    async def run(self) -> None:
        if cost := self.settings.privacy_cost():
            await describe_privately(self, self.settings.stated().totals(), cost)
        else:
            await super().run()

    async def analyse(self) -> dict[str, Any]:
        description = Description(Floor(self.floor, self.settings.secure), self.schema, self.settings.by)
        return await conduct(self, description.make(), description.withheld)


class Statistics(Study):
    """Counts, means, quantiles, histograms and correlations of the sites' rows together."""

    client = StatisticsClient
    kind = "statistics"
    functions = (site_rows.answer,)

    columns: list[str] | None = None
    """The columns to describe. By default all."""
    by: str | None = None
    """A column of levels. Each level gets figures of its own, beside those of all rows."""

    epsilon: float | None = None
    """Makes the figures differentially private, at this cost. The next four arguments are only for that."""
    delta: float | None = None
    bounds: dict[str, list[float]] | None = None
    patient: str | None = None
    """The column of patient ids, at a site whose policy names none."""
    unit: Literal["patient", "row"] | None = None
    """By default patient. Row is for a table without ids, of which only single rows can be protected."""

    def privacy_cost(self) -> ccwf.PrivacyCost | None:
        if self.epsilon is None:
            return None
        return ccwf.PrivacyCost(self.epsilon, 1e-5 if self.delta is None else self.delta, self.unit or "patient")

    def _needs_patient_column(self) -> bool:
        return self.epsilon is not None and not self.patient and self.unit != "row"

    def stated(self) -> StatedColumns:
        given = self.categorical or {}
        levels = given if isinstance(given, dict) else {name: [] for name in given}
        return StatedColumns(self.columns, self.bounds or {}, levels, self.by, self.patient)

    def site_functions(self) -> Mapping[str, Callable[[Any, ccwf.Context], Any]]:
        return super().site_functions() if self.epsilon is None else {FUNCTION: self.stated().totals().of_patients}

    def variables(self) -> list[Variable]:
        columns = [Variable(name) for name in self.columns or () if self.by is None or not same_column(name, self.by)]
        return columns if self.by is None else [*columns, Variable(self.by, ColumnKind.LEVELS)]

    def reads_all_columns(self) -> bool:
        return self.columns is None

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        if self.columns == []:
            yield "columns", "columns is empty. Leave it out to describe all."
        if self.epsilon is not None:
            yield from self.stated().faults()
        if self.patient is not None and self.unit == "row":
            yield "unit", "unit: row is for a table without ids. Leave it out, or patient."
        for argument in ("delta", "bounds", "patient", "unit"):
            if self.epsilon is None and getattr(self, argument) is not None:
                yield argument, f"{argument} is for private statistics. Give epsilon too, or leave {argument} out."
