"""What `statistics` checks and does when it has `epsilon`."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ccwf

from ..variables import column_key, same_column
from .figures import NoisyFigures
from .totals import BoundedColumn, ListedColumn, Totals

FUNCTION = "private_totals"
MAX_TOTALS = 100_000
MAX_BOUND = 1e30
_MIN_RANGE = 1e-30
_MIN_RELATIVE_RANGE = 1e-9  # of the bounds' size, below which the bins' edges could not be told apart


class StatedColumns(NamedTuple):
    """The arguments of `statistics` that say what the table holds. With `epsilon` the data may say none of it."""

    columns: Sequence[str] | None
    bounds: Mapping[str, Sequence[float]]
    levels: Mapping[str, Sequence[str]]
    by: str | None
    patient: str | None

    def names(self) -> list[str]:
        """The columns to describe."""
        names = [*self.bounds, *self.levels] if self.columns is None else self.columns
        return [name for name in names if self.by is None or not same_column(name, self.by)]

    def faults(self) -> Iterator[tuple[str, str]]:
        """Yield (argument, fault)."""
        faults = [*self._faults_of_bounds(), *self._faults_of_columns()]
        yield from faults
        if not faults and (size := math.prod(self.totals().shape)) > MAX_TOTALS:
            yield "columns", f"the columns and levels make {size:,} totals, and epsilon allows {MAX_TOTALS:,}."

    def _faults_of_bounds(self) -> Iterator[tuple[str, str]]:
        if len(_by_key(self.bounds)) < len(self.bounds):
            yield "bounds", "bounds names a column twice."
        for name, pair in self.bounds.items():
            if len(pair) != 2 or not -MAX_BOUND <= pair[0] < pair[1] <= MAX_BOUND:
                yield "bounds", f"the bounds of {name!r} must be [LOW, HIGH], with LOW less than HIGH, within ±1e30."
            elif pair[1] - pair[0] < max(_MIN_RELATIVE_RANGE * abs(pair[0]), _MIN_RANGE):
                yield "bounds", f"the bounds of {name!r} are too close together to be cut into bins."
            if column_key(name) in _by_key(self.levels):
                yield "bounds", f"{name!r} has both bounds and levels under categorical."
            elif self.columns is not None and column_key(name) not in map(column_key, self.columns):
                yield "bounds", f"bounds names {name!r}, which is not among the columns."

    def _faults_of_columns(self) -> Iterator[tuple[str, str]]:
        bounds, levels = _by_key(self.bounds), _by_key(self.levels)
        why = "With epsilon the job must state them, since the data's own would tell of single patients"
        used = [*self.names(), *([self.by] if self.by else [])]
        if not used:
            yield "bounds", f"there is no column with bounds, as in bounds: {{age: [18, 100]}}, or with levels. {why}."
        for name in used:
            as_levels = f"categorical: {{{name}: [FIRST, SECOND]}}"
            if levels.get(column_key(name)):
                continue
            if name == self.by or column_key(name) in levels:
                yield "categorical", f"{name!r} needs its levels, as in {as_levels}. {why}."
            elif column_key(name) not in bounds:
                yield "bounds", f"{name!r} needs bounds: {{{name}: [LOW, HIGH]}}, or {as_levels}. {why}."
        if self.patient is not None and column_key(self.patient) in map(column_key, used):
            yield "patient", f"{self.patient!r} holds the patients' ids, so it cannot be described."

    def totals(self) -> Totals:
        bounds, levels = _by_key(self.bounds), _by_key(self.levels)
        keys = {name: column_key(name) for name in self.names()}
        columns: dict[str, BoundedColumn | ListedColumn] = {
            name: BoundedColumn(*bounds[key]) if key in bounds else ListedColumn(tuple(levels[key]))
            for name, key in keys.items()
        }
        return Totals(columns, self.by, tuple(levels[column_key(self.by)]) if self.by else (), self.patient)


def _by_key(named: Mapping[str, Any]) -> dict[str, Any]:
    return {column_key(name): value for name, value in named.items()}


async def describe_privately(client: ccwf.ClientSideController, layout: Totals, cost: ccwf.PrivacyCost) -> None:
    """Spend all of `cost` on one sum, and commit the figures. Every site runs this."""
    shapes = {"totals": layout.shape}
    summed = await client.private_sum("totals", FUNCTION, None, shapes=shapes, clip=layout.clip, rho=cost.rho)
    if client.site == (client.starting_site or client.sites[0]):
        noise = layout.clip * math.sqrt(len(client.sites) / (2 * cost.rho))
        figures = await asyncio.to_thread(NoisyFigures(layout, noise).output, summed["totals"])
        about: dict[str, Any] = {"study": "statistics", "min_cell": None, "secure": client.settings.secure}
        about |= {"epsilon": cost.epsilon, "delta": cost.delta, "unit": cost.unit}
        await client.commit(client.rounds[0], None, output=about | figures, final=True)
