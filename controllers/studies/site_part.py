"""What a study does in the executor's process: it reads the table, describes it, and runs the study's functions on it.

Each function here is given the value of a `call` and returns its result. A result goes to this site's job process only.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ccwf

from .table import MISSING, UNLISTED, Table, row_fault
from .variables import (
    MAX_COLUMNS,
    MAX_FOUND_LEVELS,
    MAX_NAMED_LEVELS,
    ColumnKind,
    Level,
    Schema,
    Variable,
    column_key,
    level_key,
    one_spelling,
)

if TYPE_CHECKING:
    import pandas as pd

NUMBERS = "numbers"
TEXT = "text"
CHANGED = (
    "its table, or a setting for reading it, has changed since the job first read it. "
    "Restore it and resume the job, or submit the job anew"
)
MAX_LEVEL_LENGTH = 200  # characters
_ROWS_PER_LEVEL = 3  # with fewer on average, a column is more like names than like levels
_ROWS_FOR_IDS = 50  # in fewer, measurements may all differ too
_CACHE_KEY = "ccwf study"


class Wanted(NamedTuple):
    """What a study's arguments say of the table."""

    variables: Sequence[Variable]
    categorical: Mapping[str, tuple[Level, ...] | None]
    """By the column's key: the levels, if the job names them."""
    all_columns: bool
    complete_rows: bool

    def variable(self, name: str) -> Variable:
        return next((each for each in self.variables if each.name == name), Variable(name))


class Labels(NamedTuple):
    """A column as levels of this site alone."""

    levels: list[Level]
    codes: NDArray[np.int64]
    """Positions in `levels`, or MISSING."""
    spellings: dict[Level, list[str]]
    """The ways in which the table writes each level."""


@dataclass
class _Rows:
    """A site's table as it was read, without the rows that a study of complete rows drops."""

    workflow: str
    digest: str
    frame: pd.DataFrame
    dropped: int
    first_values: dict[str, tuple[str, int]]
    """For each column that has a value: NUMBERS or TEXT, and the row of the first."""
    places: dict[str, int]
    """Each column's number in the file."""
    headers: dict[str, str]
    """How the file spells each column."""
    table: Table | None = None

    @property
    def examples(self) -> int:
        """The count that a site's `min_examples` is held against. With no row to use, only `dropped` leaves."""
        return len(self.frame) or self.dropped


def describe(wanted: Wanted, floor: int, ctx: ccwf.Context) -> dict[str, Any]:
    """Read the table, and return what the sites need to agree on its columns."""
    ctx.cache.pop(_CACHE_KEY, None)
    rows = _rows(wanted, ctx)
    offers = {}
    for name in rows.frame.columns:
        variable = wanted.variable(name)
        is_text = rows.first_values.get(name, (None,))[0] == TEXT
        if variable.kind is ColumnKind.INDICATOR and variable.level is None:
            _require_zeros_and_ones(name, rows)
        elif wanted.categorical.get(column_key(name)) is None and (
            is_text or variable.kind in (ColumnKind.LEVELS, ColumnKind.INDICATOR)
        ):
            offers[name] = _offer(_labels(rows.frame[name]), floor)
    return {
        "examples": rows.examples,
        "digest": rows.digest,
        "rows": len(rows.frame),
        "dropped": rows.dropped,
        "columns": rows.places,
        "headers": rows.headers,
        "first_values": rows.first_values,
        "offers": offers,
        "like_ids": {name: _like_ids(column) for name, column in rows.frame.items() if wanted.all_columns},
    }


def run_on_table(
    function: Callable[[Table, Any], Any], wanted: Wanted, given: Mapping[str, Any], ctx: ccwf.Context
) -> dict[str, Any]:
    """Run one of a study's functions. `given` has its value, and all that it takes to build the table again."""
    rows = _rows(wanted, ctx)
    if rows.digest != given["digest"]:
        raise ccwf.Error(CHANGED)
    schema = Schema(tuple(given["columns"]), {name: tuple(levels) for name, levels in given["levels"].items()})
    if rows.table is None or rows.table.schema != schema:
        rows.table = _table(wanted, rows, schema, given["other_levels"])
    return {"examples": rows.examples, "value": function(rows.table, given["value"])}


def forget(value: None, ctx: ccwf.Context) -> None:
    """Free the table's memory for the job's later workflows."""
    ctx.cache.pop(_CACHE_KEY, None)


def presence(table: Table, value: None) -> dict[str, NDArray[np.int64]]:
    """For each column, 1 if a row has an unlisted level, and how many rows have the number 1."""
    columns = table.schema.columns
    return {
        "unlisted": np.array([name in table.codes and UNLISTED in table.codes[name] for name in columns], np.int64),
        "ones": np.array([np.count_nonzero(table.numbers.get(name, 0) == 1) for name in columns], np.int64),
    }


def _rows(wanted: Wanted, ctx: ccwf.Context) -> _Rows:
    cached: _Rows | None = ctx.cache.get(_CACHE_KEY)
    if cached is None or cached.workflow != ctx.workflow:
        cached = ctx.cache[_CACHE_KEY] = _read(wanted, ctx)
    return cached


def _read(wanted: Wanted, ctx: ccwf.Context) -> _Rows:
    kinds: dict[Any, Any] = {each.name: float if each.kind is ColumnKind.NUMBERS else None for each in wanted.variables}
    names = {column_key(name): name for name in kinds}
    for key, levels in wanted.categorical.items():
        kinds[names.get(key, key)] = levels or str
    if wanted.all_columns:
        kinds[...] = None
    frame = ctx.table(columns=kinds, study=True)
    if len(frame.columns) > MAX_COLUMNS:
        raise ccwf.Error(f"its table has more than {MAX_COLUMNS:,} columns. Name those that the study needs")
    has_value = frame.notna()
    first_values = {
        name: (TEXT if frame[name].dtype == "category" else NUMBERS, _first_row(has_value[name]))
        for name in frame.columns
        if has_value[name].any()
    }
    is_complete = has_value.all(axis="columns")
    used = frame[is_complete] if wanted.complete_rows and not is_complete.all() else frame
    digest, places, headers = (frame.attrs[key] for key in ("digest", "places", "headers"))
    return _Rows(ctx.workflow, digest, used, len(frame) - len(used), first_values, places, headers)


def _first_row(is_meant: pd.Series[bool]) -> int:
    return int(is_meant.index[int(is_meant.argmax())])


def _labels(column: pd.Series[Any]) -> Labels | None:
    """The levels that the column's rows have, in the order of the rows. None if they are too many."""
    codes, spellings = column.factorize()
    if len(spellings) > 100 * MAX_FOUND_LEVELS:  # since a level may have several spellings
        return None
    keys = [level_key(str(spelling)) for spelling in spellings]
    positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
    written: dict[Level, list[str]] = {}
    for key, spelling in zip(keys, spellings, strict=True):
        written.setdefault(key, []).append(str(spelling))
    return Labels(list(positions), np.array([*map(positions.get, keys), MISSING], np.int64)[codes], written)


def _offer(labels: Labels | None, floor: int) -> list[Level] | None:
    """The levels whose names may leave the site, or None if the column has too many."""
    if labels is None or len(labels.levels) > MAX_FOUND_LEVELS:
        return None
    counts = np.bincount(labels.codes[labels.codes != MISSING], minlength=len(labels.levels))
    if floor > 1 and counts.sum() < _ROWS_PER_LEVEL * len(counts):  # a common surname is no level
        return []
    held = zip(map(one_spelling, labels.spellings.values()), counts, strict=True)
    return sorted(level for level, count in held if count >= floor and len(level) <= MAX_LEVEL_LENGTH)


def _like_ids(column: pd.Series[Any]) -> bool | None:
    """Whether the values are whole numbers that all differ. None if they are, but too few to tell."""
    values = column.dropna()
    if len(values) and (values.dtype == "category" or (values % 1).any() or not values.is_unique):
        return False
    return True if len(values) >= _ROWS_FOR_IDS else None


def _require_zeros_and_ones(name: str, rows: _Rows) -> None:
    column = rows.frame[name]
    is_other = column.notna() & ~column.isin([0, 1])
    if is_other.any():
        remedy = f"Say which level stands for 1, as in {{{name}: LEVEL}}"
        raise row_fault(name, _first_row(is_other), f"is neither 0 nor 1. {remedy}")


def _table(wanted: Wanted, rows: _Rows, schema: Schema, other_levels: Mapping[str, Sequence[Level]]) -> Table:
    numbers = {}
    codes = {}
    for name in schema.columns:
        column = rows.frame[name if name in rows.frame else column_key(name)]  # the key, unless the job names it
        if (level := wanted.variable(name).level) is not None:
            numbers[name] = _indicator(name, column, level_key(level), other_levels.get(name))
        elif name in schema.levels:
            labels = _labels(column)
            assert labels is not None  # or the column would have been refused
            positions = {level_key(level): position for position, level in enumerate(schema.levels[name])}
            agreed = [positions.get(level, UNLISTED) for level in labels.levels]
            codes[name] = np.array([*agreed, MISSING], np.int64)[labels.codes]
        else:
            numbers[name] = column.to_numpy(np.float64)
    for array in (*numbers.values(), *codes.values()):
        array.flags.writeable = False
    return Table(schema, numbers, codes, rows.frame.index.to_numpy(np.int64))


def _indicator(name: str, column: pd.Series[Any], level: Level, others: Sequence[Level] | None) -> NDArray[np.float64]:
    """1 where the column has `level`. Unless `others` is None, it may have one more level: theirs, if they have one.

    A third level may be a site's own word for the first, and would silently count as 0.
    """
    labels = _labels(column)
    if labels is None or len(labels.levels) > MAX_NAMED_LEVELS:
        raise ccwf.Error(f"its table: column {name!r} has too many levels for {{{name}: LEVEL}}")
    if others is not None:
        allowed = [level, *others, *(each for each in labels.levels if each != level)][:2]
        if third := [position for position, each in enumerate(labels.levels) if each not in allowed]:
            row = int(column.index[(labels.codes == third[0]).argmax()])
            remedy = f"If all but {level!r} stand for 0, list the column under `categorical`"
            raise row_fault(name, row, f"has a third level. {remedy}")
    return np.array([*(each == level for each in labels.levels), np.nan], np.float64)[labels.codes]
