"""Quantiles from counts alone. No site names a value, and no quantile is read off one row.

The search counts the rows in each power of ten. It cuts the bin that holds a wanted rank into tenths, again and again,
until that bin has fewer rows than the floor. The quantile is then interpolated over neighbouring bins that reach it.
"""

import math
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from . import site_rows
from .site_rows import Scope
from .steps import Array, Floor, Question, Steps, total

_POWERS = [float(f"1e{exponent}") for exponent in range(-30, 31)]
_FIRST_CUTS = [*(-power for power in reversed(_POWERS)), 0.0, *_POWERS]
_MAX_DEPTH = 20  # A float has 17 digits.


@dataclass(frozen=True)
class Ranked:
    """What a search has found."""

    count: int
    values: list[float]
    """For each share, the quantile. One that is too close to an end is replaced by the nearest that is not."""
    is_central: list[bool]
    """For each share, whether the floor's number of rows lies on either side. Only then may its value be shown."""
    ties: dict[float, int]
    """Those values that the floor's number of rows have in common, with their counts."""


def search(floor: Floor, scope: Scope, column: str, stratum: int | None, shares: list[float]) -> Steps[Ranked]:
    """Finds the quantiles at `shares`. The stratum's count of numbers must be neither 0 nor small."""
    # Where the floor applies to each site, a site's numbers count in runs. A bin of one run is not worth cutting.
    run, enough = (1, floor.rows) if floor.is_secure else (floor.rows, 2 * floor.rows)

    def probe(cuts: list[float], bins: list[list[float]]) -> Steps[Array]:
        return total(Question(site_rows.probe, (scope, column, stratum, run, cuts, bins)))

    known = dict(zip(_FIRST_CUTS, (yield from probe(_FIRST_CUTS, [])).tolist(), strict=True))
    count = known[_FIRST_CUTS[-1]]
    wanted = np.array(shares) * (count - 1) + 0.5
    margin = min(floor.rows - 0.5, count / 2)
    ranks = np.clip(wanted, margin, count - margin)
    ties: dict[float, int] = {}
    flat: set[float] = set()  # the lower edges of bins that hold nothing else
    seen: set[tuple[float, float]] = set()
    for _ in range(_MAX_DEPTH):
        edges, counts = _in_order(known)
        holding = {(edges[index - 1], edges[index]) for index in np.searchsorted(counts, ranks, "right")}
        sizes = {(low, high): known[high] - known[low] for low, high in sorted(holding - seen) if low not in flat}
        bins = [bin for bin, size in sizes.items() if size >= floor.rows]
        if not bins:
            break
        seen.update(bins)
        cuts = [cut for bin in bins if sizes[bin] >= enough for cut in _tenths(*bin)]
        answers = (yield from probe(cuts, [list(bin) for bin in bins])).tolist()
        known.update(zip(cuts, answers, strict=False))
        mixed, real = np.reshape(answers[len(cuts) :], (2, -1))
        flat.update(bin[0] for bin, is_mixed in zip(bins, mixed, strict=True) if not is_mixed)
        ties.update({bin[0]: sizes[bin] for bin, is_real in zip(bins, real, strict=True) if is_real and bin[0] in flat})
    edges, counts = _in_order(known)
    values = [_value_at(rank, edges, counts, ties, floor.rows) for rank in ranks]
    is_central = (wanted >= floor.rows) & (count - wanted >= floor.rows)
    return Ranked(count, sorted(values), is_central.tolist(), ties)


def round_step(least: float) -> Decimal:
    """The smallest of 1, 2 and 5 times a power of ten that is at least `least`."""
    power = Decimal(10) ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if float(factor * power) >= least)


def _in_order(known: dict[float, int]) -> tuple[list[float], Array]:
    edges = sorted(known)
    return edges, np.array([known[edge] for edge in edges])


def _tenths(low: float, high: float) -> list[float]:
    """The numbers between two edges that have one more decimal digit. Decimal makes them equal those in a file."""
    start = Decimal(repr(low))
    step = Decimal(10) ** ((Decimal(repr(high)) - start) / 2).adjusted()
    return sorted({cut for index in range(1, 20) if low < (cut := float(start + index * step)) < high})


def _value_at(rank: float, edges: list[float], counts: Array, ties: dict[float, int], least: int) -> float:
    after = int(np.searchsorted(counts, rank, "right"))
    if edges[after - 1] in ties:
        return edges[after - 1]
    # The narrowest span of bins around the rank that holds enough rows.
    ends = np.maximum(np.searchsorted(counts, counts[:after] + least), after)
    spans = [(edges[end] - edges[start], start, end) for start, end in enumerate(ends) if end < len(edges)]
    width, start, end = min(spans)
    value = edges[start] + width * (rank - counts[start]) / (counts[end] - counts[start])
    # All digits would spell out the span's counts. The middle of a step is as good, and seldom a value in the data.
    step = Decimal(10) ** (math.floor(math.log10(width)) - 1)
    return float((math.floor(Decimal(value) / step) + Decimal("0.5")) * step)
