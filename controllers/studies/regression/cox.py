"""The workflow `cox`: proportional hazards, stratified by site.

Without strata, the sites would have to sum over each risk set, and two of those often differ by one patient.
"""

from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np

from ..study import Refusal
from ..table import Table
from ..variables import ColumnKind, Indicator, Variable
from . import fit
from .cells import CELL_FUNCTIONS, Counts, below_floor, require_large_cells
from .cox_likelihood import CoxLikelihood
from .dominance import dominance_share, require_no_dominant_rows
from .newton import Floats


class CoxModel(TypedDict, total=False):
    """What a site needs to know of the model. The scales are added once the sums have given them."""

    time: str
    event: str
    terms: list[fit.Term]
    scales: Floats


# At each site, in the executor's process.


def check_times(table: Table, model: CoxModel) -> int:
    """Raise an error for a time that cannot be. Returns the number of events."""
    fit.require_ordinary_numbers(table)
    problem = "is a negative time. If it stands for a missing value, list it under `missing` in the site's settings"
    table.require(model["time"], table.numbers[model["time"]] >= 0, problem)
    return int(np.count_nonzero(table.numbers[model["event"]]))


def count_unusual_rows(table: Table, model: CoxModel) -> Counts:
    """For each term, the rows at risk that differ from the site's median. Only those tell of its coefficient."""
    columns = _likelihood(table, model).columns
    middle = columns.shape[1] // 2
    counts = [np.count_nonzero(values != np.partition(values, middle)[middle]) if middle else 0 for values in columns]
    return np.array(counts, np.int64)


def spread_within_site(table: Table, model: CoxModel) -> dict[str, Floats]:
    return {"roots": np.array([np.linalg.norm(values) for values in _likelihood(table, model).columns])}


def cox_share(table: Table, value: tuple[CoxModel, Floats]) -> dict[str, Any]:
    model, point = value
    return fit.scaled_share(_likelihood(table, model).derivatives, point, model["scales"])


def cox_dominance(table: Table, value: tuple[tuple[CoxModel, Floats], Any]) -> dict[str, Any]:
    (model, point), step = value
    columns = _likelihood(table, model).weighted_columns(point / model["scales"])
    no_residuals = np.zeros(columns.shape[1])  # only the order of the times counts, so none can be extreme
    return dominance_share([(columns, no_residuals)], np.append(model["scales"], 1.0), step)


def _likelihood(table: Table, model: CoxModel) -> CoxLikelihood:
    if CoxLikelihood not in table.cache:
        time, event = table.numbers[model["time"]], table.numbers[model["event"]]
        table.cache[CoxLikelihood] = CoxLikelihood(fit.matrix_of(table, model["terms"]), time, event)
    likelihood: CoxLikelihood = table.cache[CoxLikelihood]
    return likelihood


# At each site, in the job process.


class CoxClient(fit.RegressionClient):
    """Fits the model on scaled columns, so that their units do not matter."""

    settings: "Cox"

    async def analyse(self) -> dict[str, Any]:
        settings = self.settings
        terms = self.terms()
        model = CoxModel(time=settings.time, event=Variable.indicator(settings.event).name, terms=terms)
        own_events = await self.compute(check_times, model)
        await require_large_cells(self, settings.predictors, model["event"], is_event=True)
        await self.require_all_levels()
        events = await self._count_events(own_events)
        await self.require_rows_for(len(terms), own_events, events, "events")

        model["scales"] = scales = await self._scales(model)
        columns = [name for name, _ in terms]
        maximum = await self.find_maximum(cox_share, model, np.zeros(len(terms)), columns)
        await require_no_dominant_rows(self, cox_dominance, (model, maximum.point), columns, model["event"])
        errors = np.sqrt(maximum.covariance.diagonal())
        shows_censored = 0 < self.rows - events < self.floor
        if shows_censored:
            self.withhold("the number of events", "it would show a number of censored rows below min_cell")
        return {
            "family": "cox",
            "time": settings.time,
            "event": fit.name_of(settings.event),
            "rows": self.rows,
            "dropped": self.dropped,
            "events": None if shows_censored else events,
            "coefficients": fit.coefficient_table(self.names_of(terms), maximum.point / scales, errors / scales),
            "reference": self.reference_levels(),
        }

    async def _count_events(self, own: int) -> int:
        """A site without events adds zeros to every sum of the fit, so it does not help to hide the others."""
        sites = (await self.sum("sites with events", {"sites": own > 0}))["sites"]
        if not sites:
            raise Refusal(f"no complete row has the event {fit.name_of(self.settings.event)!r}. Check `event`")
        if self.settings.secure and sites < self.min_contributors:
            problem = f"a secure fit needs events at {self.min_contributors} sites, or it would show a site's sums"
            raise Refusal(f"{problem}. Add sites, or set `secure: false`")
        return int((await self.sum("events", {"events": own}))["events"])

    async def _scales(self, model: CoxModel) -> Floats:
        """Refuses a term that varies too little within the sites, since only rows of one site are compared."""
        names = np.array([name for name, _ in model["terms"]], object)
        is_small = await self.too_small("unusual rows", await self.compute(count_unusual_rows, model))
        if is_small.any():
            what = f"within the sites, {names[is_small][0]!r} varies in"
            raise below_floor(self, what, "Leave the column out, or merge levels in the tables")
        roots = (await self.total("spreads", spread_within_site, model))["roots"]
        if not roots.all():
            problem = "the model is stratified by site, so a column or level that is constant within each site"
            raise Refusal(f"{problem} has no effect to find. Leave out {fit.quoted(names[roots == 0])}")
        return fit.scales_of(roots, self.rows)


class Cox(fit.Regression):
    """A Cox model of the pooled rows, with a baseline hazard for each site, and Efron's method for ties."""

    client = CoxClient
    kind = "cox"
    functions = (
        check_times,
        count_unusual_rows,
        spread_within_site,
        cox_share,
        cox_dominance,
        fit.count_levels,
        *CELL_FUNCTIONS,
    )

    time: str
    event: Indicator

    def variables(self) -> list[Variable]:
        return [
            Variable(self.time, ColumnKind.NUMBERS),
            Variable.indicator(self.event),
            *map(Variable, self.predictors),
        ]

    def check(self) -> Iterator[tuple[str, str]]:
        yield from super().check()
        if not self.predictors:
            yield "predictors", "predictors must name a column. For survival alone, use kaplan_meier."
