"""The figures of one column of numbers, for all rows and for each group."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

from ..floor import WITHHELD
from . import few_values, merging, site_rows
from .quantiles import Ranked, round_step, search
from .site_rows import Scope
from .steps import Array, Floor, Question, Steps, together, total
from .suppression import suppress

SHARES = [0.05, 0.25, 0.5, 0.75, 0.95]
_MAX_BINS = 15

FEW_ROWS = "it would rest on fewer rows than min_cell"
SMALL_COUNT = "a count below min_cell would be shown, or would follow from the other figures"
_SOLVABLE = "they would show a count below min_cell, or the values of so few rows that lie far from all others"
_EXTREME = "fewer rows than min_cell lie beyond it"


@dataclass
class Figures:
    """What is shown of a column for one set of rows."""

    shown: dict[str, Any]
    withheld: dict[str, str] = field(default_factory=dict)
    """The reason for each figure that is withheld."""


@dataclass(frozen=True)
class Described:
    """A column's figures. The key None stands for all rows, and a number for that group."""

    figures: dict[int | None, Figures]
    two_values: list[float] | None = None
    """The column's values, if it has just two."""


def no_numbers() -> dict[str, Any]:
    quantiles = dict.fromkeys(map(str, SHARES))
    return {"count": None, "missing": None, "mean": None, "std": None, "quantiles": quantiles, "histogram": None}


def describe_numbers(floor: Floor, scope: Scope, column: str, rows: dict[int | None, int]) -> Steps[Described]:
    """Describes `column` for each key of `rows`, which gives the number of rows there."""
    return _NumericColumn(floor, scope, column, rows).describe()


class _NumericColumn:
    """Fills in a column's figures: first counts, and then whatever those allow."""

    def __init__(self, floor: Floor, scope: Scope, column: str, rows: dict[int | None, int]) -> None:
        self._floor, self._scope, self._column, self._rows = floor, scope, column, rows
        self._groups = list(range(len(scope["levels"])))
        self._figures = {part: Figures(no_numbers()) for part in rows}

    def describe(self) -> Steps[Described]:
        floor = self._floor
        presence = yield from floor.counts(self._question(site_rows.presence))
        yield from self._count(presence)
        found = yield from self._quantiles(presence)
        if None not in found:
            return Described(self._figures)
        values = few_values.likely_values(found.values())
        counts = yield from floor.counts(self._question(site_rows.value_counts, values))
        allowed = yield from self._parts_with_moments(counts, found[None])
        for part in found.keys() - allowed:
            self._figures[part].withheld["mean and std"] = _SOLVABLE
        yield from together(self._moments(part, found[part]) for part in found if part in allowed)
        yield from self._histograms(found, counts)
        overall = counts.sum(axis=0)
        if None not in allowed or (yield from floor.anywhere(overall[-1] > 0 or np.count_nonzero(overall) > 2)):
            return Described(self._figures)
        held = np.array(values)[(yield from floor.anywhere(overall[:-1] > 0))].tolist()
        return Described(self._figures, held if len(held) == 2 else None)

    def _question(self, function: Any, *arguments: Any) -> Question:
        return Question(function, (self._scope, self._column, *arguments))

    def _count(self, presence: Array) -> Steps[None]:
        counts = yield from suppress(self._floor, presence[:, np.newaxis])
        for part, figures in self._figures.items():
            count = int((counts.overall if part is None else counts.strata[part])[-1])
            if count == WITHHELD:
                figures.withheld["count and missing"] = SMALL_COUNT
            else:
                figures.shown.update(count=count, missing=self._rows[part] - count)

    def _quantiles(self, numbers: Array) -> Steps[dict[int | None, Ranked]]:
        """Searches each part that has enough numbers. `numbers` has their count for each stratum."""
        counts = np.array([numbers.sum() if part is None else numbers[part] for part in self._figures])
        is_small, has_any = yield from self._floor.anywhere([self._floor.is_small(counts), counts > 0])
        parts = []
        for index, (part, figures) in enumerate(self._figures.items()):
            if is_small[index] or (is_small[0] and has_any[index]) or (not has_any[index] and figures.withheld):
                figures.withheld["mean, std, quantiles and histogram"] = FEW_ROWS
            elif has_any[index]:
                parts.append(part)
        searches = yield from together(search(self._floor, self._scope, self._column, part, SHARES) for part in parts)
        for part, found in zip(parts, searches, strict=True):
            figures = self._figures[part]
            for share, value, is_central in zip(SHARES, found.values, found.is_central, strict=True):
                figures.shown["quantiles"][str(share)] = value if is_central else None
            if outer := [str(share) for share, is_in in zip(SHARES, found.is_central, strict=True) if not is_in]:
                figures.withheld[f"quantiles {', '.join(outer)}"] = _EXTREME
        return dict(zip(parts, searches, strict=True))

    def _parts_with_moments(self, counts: Array, found: Ranked) -> Steps[set[int | None]]:
        """The strata that are not shown follow from the others, taken together. So together they must pass too."""
        floor = self._floor
        far = yield from floor.counts(self._question(site_rows.outside, *_far_limits(found)))

        def fails(strata: list[int]) -> bool:
            is_solvable = few_values.moments_give_away(floor, counts[strata].sum(axis=0))
            return is_solvable or bool(floor.is_small(far[strata].sum()))

        strata = list(range(len(counts)))
        all_fail, *has_failed = yield from floor.anywhere([fails(strata), *(fails([group]) for group in self._groups)])
        if all_fail:
            return set()
        # The exact mean of whole numbers would show a withheld count, which is its denominator.
        counted = [group for group in self._groups if self._figures[group].shown["count"] is not None]
        shown = sorted((group for group in counted if not has_failed[group]), key=lambda group: -self._rows[group])
        while shown and (yield from floor.anywhere(fails([stratum for stratum in strata if stratum not in shown]))):
            shown.pop()
        return {None, *shown}

    def _moments(self, part: int | None, found: Ranked) -> Steps[None]:
        """Two passes, since the squares of numbers near 1e9 have no digits left for their variance."""
        count = found.count
        centre = float((yield from total(self._question(site_rows.numbers_sum, part)))[0]) / count
        # Sums have a fixed number of digits after the point. A power of two brings the squares into their range.
        unit = math.ldexp(1, math.frexp(max(abs(centre), abs(found.values[0]), abs(found.values[-1])))[1])
        first, second = (yield from total(self._question(site_rows.moments, part, centre, unit))).tolist()
        squares = second - first * first / count
        self._figures[part].shown["mean"] = centre + unit * first / count
        if count > 1:
            self._figures[part].shown["std"] = (
                unit * math.sqrt(squares / (count - 1)) if squares > 1e-13 * second else 0.0
            )

    def _histograms(self, found: dict[int | None, Ranked], counts: Array) -> Steps[None]:
        """The groups' bins are made of whole bins of all rows, so that no thin bin follows from a difference."""
        floor = self._floor
        fails = yield from floor.anywhere(
            [few_values.histogram_gives_away(floor, line) for line in (counts.sum(0), *counts)]
        )
        edges = [] if fails[0] else (yield from self._merged(_grid(found[None], floor.rows), [None]))
        yield from self._show_bins([None], edges, SMALL_COUNT if fails[0] else None)
        groups = [part for part in found if part is not None]
        if not groups:
            return
        # The groups' bins add up to those of all rows, so either all groups have a histogram, or none.
        strata: list[int | None] = list(range(len(counts)))
        is_thin = yield from floor.anywhere(floor.is_small(counts.sum(axis=1)).any())
        if fails.any() or is_thin:
            yield from self._show_bins(groups, [], SMALL_COUNT)
        else:
            yield from self._show_bins(groups, (yield from self._merged(edges, strata)), None)

    def _merged(self, edges: list[float], strata: list[int | None]) -> Steps[list[float]]:
        """Those of `edges` that leave no small bin in any of `strata`."""
        grid = [-site_rows.LARGEST, *edges, site_rows.LARGEST]

        def cumulative(places: list[int]) -> Steps[Array]:
            return self._floor.counts(self._question(site_rows.below, strata, [grid[place] for place in places]))

        return [grid[place] for place in (yield from merging.cuts(self._floor, cumulative, 0, len(grid) - 1))]

    def _show_bins(self, parts: list[Any], edges: list[float], why_not: str | None) -> Steps[None]:
        if not edges:
            for part in parts:
                self._figures[part].withheld["histogram"] = why_not or "no two bins would each have min_cell rows"
            return
        cumulative = yield from total(self._question(site_rows.below, parts, [*edges, site_rows.LARGEST]))
        for part, line in zip(parts, cumulative.tolist(), strict=True):
            bins = [high - low for low, high in pairwise([0, *line])]
            self._figures[part].shown["histogram"] = {"edges": [None, *edges, None], "counts": bins}


def _far_limits(found: Ranked) -> tuple[float, float]:
    """A row beyond these makes up nearly all of the variance, which then gives its value to about three digits."""
    low, high = found.values[0], found.values[-1]
    reach = 10 * (high - low) * math.sqrt(found.count)
    return low - reach, high + reach


def _grid(found: Ranked, least: int) -> list[float]:
    """Round edges between the outer quantiles. They owe nothing to the extremes, which lie in the two open bins."""
    low, high = found.values[0], found.values[-1]
    bins = min(max(found.count // (2 * least), 2), _MAX_BINS)
    step = round_step((high - low) / bins) if high > low else Decimal(1)
    if few_values.is_mostly_ties(found) and all(value.is_integer() for value in found.ties):
        step = max(step, Decimal(1))
    first, last = math.floor(Decimal(repr(low)) / step), math.floor(Decimal(repr(high)) / step) + 1
    return sorted({float(index * step) for index in range(first, last + 1)})
