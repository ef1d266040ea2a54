"""The totals of private statistics, and each patient's part in them, which is found in the executor's process."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import ccwf

Floats: TypeAlias = NDArray[np.float64]

BINS = 10
_BATCH = 2**20  # numbers that are handed over at a time


@dataclass(frozen=True)
class BoundedColumn:
    """A column of numbers. Its totals count the missing values and each bin's, and then add up z and 2z² - 1.

    z is the value, held within the bounds and scaled to run from -1 to 1. Both sums so use all of that range.
    """

    low: float
    high: float

    width = 1 + BINS + 2
    squared_length = 3  # at most, of what one row adds

    @property
    def edges(self) -> Floats:
        """Without the last digits, so that a bin which begins at 0.3 holds 0.3."""
        decimals = 9 - math.floor(math.log10(self.high - self.low))
        return np.array([round(edge, decimals) + 0.0 for edge in np.linspace(self.low, self.high, BINS + 1).tolist()])

    def of_rows(self, values: Floats) -> Floats:
        is_there = ~np.isnan(values)
        z = 2 * (np.clip(values, self.low, self.high) - self.low) / (self.high - self.low) - 1
        cells = np.where(is_there, 1 + np.searchsorted(self.edges[1:-1], values, side="right"), 0)
        return np.column_stack([np.eye(1 + BINS)[cells], np.where(is_there, [z, 2 * z**2 - 1], 0).T])


@dataclass(frozen=True)
class ListedColumn:
    """A column of levels. Its totals count the missing values, and then each level."""

    levels: Sequence[str]

    squared_length = 1

    @property
    def width(self) -> int:
        return 1 + len(self.levels)

    def of_rows(self, codes: NDArray[np.int64]) -> Floats:
        """`codes` are positions in `levels`, or -1."""
        added = np.zeros((len(codes), self.width))
        added[np.arange(len(codes)), codes + 1] = 1
        return added


@dataclass(frozen=True)
class Totals:
    """The layout of the totals, which follows from the job alone.

    There is a line for each level of `by`, after one for the rows that have none. It has the number of patients, and
    then each column's totals.
    """

    columns: Mapping[str, BoundedColumn | ListedColumn]
    by: str | None
    groups: Sequence[str]
    patient: str | None

    @property
    def shape(self) -> tuple[int, int]:
        return 1 + len(self.groups), 1 + sum(column.width for column in self.columns.values())

    @property
    def clip(self) -> float:
        """The greatest length of what one row adds. A patient adds the mean of such rows, so nothing is clipped off."""
        return math.sqrt(1 + sum(column.squared_length for column in self.columns.values()))

    def by_column(self, line: Floats) -> dict[str, Floats]:
        ends = np.cumsum([column.width for column in self.columns.values()], dtype=np.int64)
        return dict(zip(self.columns, np.split(line[1:], ends), strict=False))  # the last part is empty

    def of_patients(self, value: None, ctx: ccwf.Context) -> Iterator[tuple[dict[str, Floats], Any]]:
        """The function of the `private_sum`. Each of a patient's k rows counts for 1/k."""
        kinds: dict[str, Any] = {
            name: column.levels if isinstance(column, ListedColumn) else float for name, column in self.columns.items()
        }
        kinds |= {self.by: self.groups} if self.by else {}
        table = ctx.table(columns=kinds, patient=self.patient)
        for name in kinds.keys() - set(table.columns):
            raise ccwf.Error(f"{name!r} holds this site's patient ids, so it cannot be described")
        table = table[table.index.notna()]
        patients, _ = table.index.factorize()
        shares = 1 / np.bincount(patients)[patients]
        cells: dict[Any, Any] = {
            name: column.cat.codes.to_numpy(np.int64) if column.dtype == "category" else column.to_numpy(np.float64)
            for name, column in table.items()
        }
        lines = cells[self.by] + 1 if self.by else np.zeros(len(table), np.int64)
        step = max(_BATCH // math.prod(self.shape), 1)
        for start in range(0, len(table), step):
            rows = slice(start, start + step)
            count = len(patients[rows])
            parts = [column.of_rows(cells[name][rows]) for name, column in self.columns.items()]
            added = np.zeros((count, *self.shape))
            added[np.arange(count), lines[rows]] = np.column_stack([np.ones(count), *parts]) * shares[rows, None]
            yield {"totals": added}, patients[rows]
