"""All that the two workflows compute from a site's rows. It runs in the executor's process."""

from typing import Any, TypedDict

import numpy as np

from ..table import MISSING, UNLISTED, Table
from .steps import Array

LARGEST = 1e30
"""No number may be larger in size. Sums have a fixed range, and the search for quantiles starts from this one."""


class Scope(TypedDict):
    """Divides the rows into strata: one for each of `levels`, and then one for the rest."""

    by: str | None
    levels: list[int]
    has_rest: bool
    """Whether the other rows form the last stratum. If not, they are left out."""
    needs: list[str]
    """Rows without a number in one of these columns are left out."""


def strata_in(scope: Scope) -> int:
    return len(scope["levels"]) + scope["has_rest"]


def _strata(table: Table, scope: Scope) -> Array:
    """Each row's stratum, or -1."""
    key = ("strata", scope["by"], tuple(scope["levels"]), scope["has_rest"], tuple(scope["needs"]))
    if key not in table.cache:
        rest = len(scope["levels"]) if scope["has_rest"] else -1
        if scope["by"] is None:
            strata = np.full(table.rows, rest)
        else:
            # MISSING and UNLISTED are negative, so they pick the two entries at the end.
            by_code = np.full(len(table.schema.levels[scope["by"]]) + 2, rest)
            by_code[scope["levels"]] = range(len(scope["levels"]))
            strata = by_code[table.codes[scope["by"]]]
        for name in scope["needs"]:
            strata[np.isnan(table.numbers[name])] = -1
        table.cache[key] = strata
    return np.asarray(table.cache[key])


def _sorted(table: Table, scope: Scope, column: str, stratum: int | None) -> Array:
    """The numbers of one stratum, or with None of all."""
    key = ("sorted", repr(scope), column, stratum)
    if key not in table.cache:
        values, strata = table.numbers[column], _strata(table, scope)
        table.require(column, ~(np.abs(values) >= LARGEST), f"is {LARGEST:g} or more in size")
        table.cache[key] = np.sort(values[(strata >= 0 if stratum is None else strata == stratum) & ~np.isnan(values)])
    return np.asarray(table.cache[key])


def _crossed(table: Table, scope: Scope, cells: Array, size: int) -> Array:
    """Counts the rows by stratum and cell."""
    strata = _strata(table, scope)
    counts = np.bincount((strata * size + cells)[strata >= 0], minlength=strata_in(scope) * size)
    return counts.reshape(-1, size)


def rows(table: Table, scope: Scope) -> Array:
    """The rows of each stratum."""
    return _crossed(table, scope, np.zeros(table.rows, dtype=np.int64), 1)[:, 0]


def left_out(table: Table, scope: Scope) -> Array:
    return np.array([np.count_nonzero(_strata(table, scope) < 0)])


def level_counts(table: Table, scope: Scope, column: str) -> Array:
    """For each stratum, the rows of each level, and then those of unlisted levels."""
    codes, size = table.codes[column], len(table.schema.levels[column])
    cells = np.where(codes == MISSING, size + 1, np.where(codes == UNLISTED, size, codes))
    return _crossed(table, scope, cells, size + 2)[:, :-1]


def presence(table: Table, scope: Scope, column: str) -> Array:
    """For each stratum, the rows with a number."""
    return _crossed(table, scope, np.isnan(table.numbers[column]), 2)[:, 0]


def outside(table: Table, scope: Scope, column: str, low: float, high: float) -> Array:
    """For each stratum, the numbers under `low` or over `high`."""
    return _crossed(table, scope, (table.numbers[column] < low) | (table.numbers[column] > high), 2)[:, 1]


def below(table: Table, scope: Scope, column: str, strata: list[int | None], cuts: list[float]) -> Array:
    """For each of `strata`, how many numbers are below each cut."""
    return np.array([np.searchsorted(_sorted(table, scope, column, stratum), cuts) for stratum in strata])


def probe(
    table: Table, scope: Scope, column: str, stratum: int | None, run: int, cuts: list[float], bins: list[list[float]]
) -> Array:
    """How many numbers are below each cut. Then for each bin, 1 if it holds a number other than its lower edge.

    Each `run` neighbouring numbers count as their mean, so that no bin, however narrow, holds fewer than that. A mean
    may equal an edge by chance. So last comes 1 for each bin whose lower edge really is the number of `run` rows.
    """
    key = ("runs", repr(scope), column, stratum, run)
    numbers = _sorted(table, scope, column, stratum)
    if key not in table.cache:
        table.cache[key] = _averaged(numbers, run)
    values = table.cache[key]
    lows, highs = np.reshape(bins, (-1, 2)).T
    in_bin = np.searchsorted(values, highs) - np.searchsorted(values, lows)
    is_mixed, is_real = in_bin > _equal(values, lows), _equal(numbers, lows) >= run
    return np.array([*np.searchsorted(values, cuts), *is_mixed, *is_real], dtype=np.int64)


def _equal(ordered: Array, values: Any) -> Array:
    """How often each of `values` occurs."""
    return np.asarray(np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values))


def _averaged(values: Array, run: int) -> Array:
    if run == 1 or not len(values):
        return values
    # An extreme would move the mean of its run as far as it likes.
    inner = min(run - 1, (len(values) - 1) // 2)
    values = np.clip(values, values[inner], values[-1 - inner])
    starts = np.arange(max(len(values) // run, 1)) * run
    sizes = np.diff(starts, append=len(values))
    # The clip keeps the mean of equal numbers exact.
    means = np.clip(np.add.reduceat(values, starts) / sizes, values[starts], values[starts + sizes - 1])
    return np.repeat(means, sizes)


def value_counts(table: Table, scope: Scope, column: str, values: list[float]) -> Array:
    """For each stratum, the rows that have each of `values`, and then those with another number."""
    counts = []
    for stratum in range(strata_in(scope)):
        numbers = _sorted(table, scope, column, stratum)
        equal = _equal(numbers, values)
        counts.append([*equal, len(numbers) - equal.sum()])
    return np.array(counts, dtype=np.int64)


def moments(table: Table, scope: Scope, column: str, stratum: int | None, centre: float, unit: float) -> Array:
    """The sum of the distances from `centre`, and that of their squares."""
    distances = (_sorted(table, scope, column, stratum) - centre) / unit
    return np.array([distances.sum(), (distances * distances).sum()])


def numbers_sum(table: Table, scope: Scope, column: str, stratum: int | None) -> Array:
    return np.array([_sorted(table, scope, column, stratum).sum()])


def pair_counts(table: Table, classes: list[tuple[str, float | None]]) -> Array:
    """The rows in each two of `classes`. A class is a column with one of its values, or with None for any."""
    members = np.empty((len(classes), table.rows))
    for index, (column, value) in enumerate(classes):
        members[index] = ~np.isnan(table.numbers[column]) if value is None else table.numbers[column] == value
    return np.asarray(members @ members.T).astype(np.int64)


def differing_rows(table: Table, columns: list[str]) -> Array:
    """At [i, j, k], the rows that have a number in column i, and in just one of the columns j and k."""
    is_present = np.array([~np.isnan(table.numbers[column]) for column in columns])
    patterns = is_present[:, ~is_present.all(axis=0)].astype(np.float64)
    counts = []
    for has_column in patterns:
        only_first = (patterns * has_column) @ (1 - patterns).T
        counts.append(only_first + only_first.T)
    return np.array(counts).astype(np.int64)


def products(table: Table, columns: list[str], means: list[float], stds: list[float], pairs: Array) -> Array:
    """For each pair (x, y) of standardised columns, over the rows that have both: n, Σx, Σy, Σx², Σy² and Σxy."""
    values = np.array(
        [(table.numbers[name] - mean) / std for name, mean, std in zip(columns, means, stds, strict=True)]
    )
    is_missing = np.isnan(values)
    values[is_missing] = 0
    present = (~is_missing).astype(np.float64)
    sums, squares = values @ present.T, (values * values) @ present.T
    x, y = pairs.T
    return np.array(
        [(present @ present.T)[x, y], sums[x, y], sums[y, x], squares[x, y], squares[y, x], (values @ values.T)[x, y]]
    )


def _times(table: Table, scope: Scope, time: str, event: str) -> list[list[Array]]:
    """At [0][s], the sorted times of the events of stratum s. At [1][s], those of its censored rows."""
    key = ("times", repr(scope), time, event)
    if key not in table.cache:
        values, events, strata = table.numbers[time], table.numbers[event], _strata(table, scope)
        table.require(time, ~(values < 0), "is negative")
        table.cache[key] = [
            [np.sort(values[(strata == stratum) & (events == kind)]) for stratum in range(strata_in(scope))]
            for kind in (1, 0)
        ]
    return list(table.cache[key])


def ended(table: Table, scope: Scope, time: str, event: str, times: list[float]) -> Array:
    """At [0, s, t], the events of stratum s up to and at time t. At [1, s, t], its censored rows likewise."""
    kinds = _times(table, scope, time, event)
    return np.array([[np.searchsorted(own, times, "right") for own in kind] for kind in kinds], dtype=np.int64)


def event_times(table: Table, scope: Scope, time: str, event: str, ends: list[float]) -> Array:
    """For each interval, the sum of the times of all strata's events in it, in units of its end."""
    times = np.concatenate(_times(table, scope, time, event)[0])
    sums = np.bincount(np.searchsorted(ends, times), weights=times, minlength=len(ends))
    return np.asarray(sums[: len(ends)] / ends)


def _risk_sets(table: Table, scope: Scope, time: str, event: str) -> tuple[Array, Array]:
    """Each stratum's rows at risk and events, at each of this site's event times at which two strata are at risk."""
    events, censored = _times(table, scope, time, event)
    times = np.unique(np.concatenate(events))
    at_risk = np.array([[len(own) - np.searchsorted(own, times) for own in kind] for kind in (events, censored)]).sum(0)
    is_telling = np.count_nonzero(at_risk, axis=0) > 1
    return at_risk[:, is_telling], np.array([_equal(own, times[is_telling]) for own in events])


def compared(table: Table, scope: Scope, time: str, event: str) -> Array:
    """What `log_rank_terms` rests on: the rows of each stratum, and last the events."""
    at_risk, events = _risk_sets(table, scope, time, event)
    return np.append(at_risk.max(axis=1, initial=0), events.sum())


def log_rank_terms(table: Table, scope: Scope, time: str, event: str) -> Array:
    """First each stratum's events less those expected if all had one hazard. Then the lines of their covariance."""
    at_risk, events = _risk_sets(table, scope, time, event)
    everyone, all_events = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / everyone
    weighted = shares * (all_events * ((everyone - all_events) / (everyone - 1)))
    excess = (events - shares * all_events).sum(axis=1)
    return np.vstack([excess, np.diag(weighted.sum(axis=1)) - weighted @ shares.T])


def has_fractions(table: Table, column: str) -> Array:
    return np.array([np.any(table.numbers[column] % 1 > 0)], dtype=np.int64)


_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(rows, left_out, level_counts, presence, outside, below, probe, value_counts, moments, numbers_sum),
        *(pair_counts, differing_rows, products, ended, event_times, compared, log_rank_terms, has_fractions),
    )
}


def answer(table: Table, calls: dict[str, Any]) -> dict[str, Array]:
    """Runs several of this module's functions, each given by its name and its arguments."""
    return {key: _FUNCTIONS[name](table, *arguments) for key, (name, arguments) in calls.items()}
