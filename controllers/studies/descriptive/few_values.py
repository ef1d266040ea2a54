"""When the figures of a column with few different numbers would give away a small count.

The count, the mean and the standard deviation are three equations. They can be solved for the rows of up to three
known values, as in a column of 0 and 1. A histogram adds an equation for each bin.

The rules take `counts`: the rows with each of `likely_values`, and last those with any other number.
"""

import math
from collections.abc import Iterable

import numpy as np

from .quantiles import Ranked
from .steps import Array, Floor

_CODES = (0.0, 1.0, 2.0)
_MAX_SCALE = 12


def likely_values(searches: Iterable[Ranked]) -> list[float]:
    """The numbers that a reader could know a column to hold: usual codes, a short scale, and those of most rows."""
    values = set(_CODES)
    for found in searches:
        low, high = math.floor(found.values[0]), math.ceil(found.values[-1])
        if high - low <= _MAX_SCALE:
            values.update(map(float, range(low - 2, high + 3)))
        if is_mostly_ties(found):
            values.update(found.ties)
    return sorted(values)


def is_mostly_ties(found: Ranked) -> bool:
    return 2 * sum(found.ties.values()) > found.count


def moments_give_away(floor: Floor, counts: Array) -> bool:
    """Whether the mean and the standard deviation are of too few rows, or show a small count."""
    if floor.is_small(counts.sum()):
        return True
    is_nearly_constant = counts[:-1].max() >= floor.rows and floor.is_small(counts.sum() - counts[:-1].max())
    is_solvable = counts[-1] < floor.rows and np.count_nonzero(counts) <= 3 and floor.is_small(counts).any()
    return bool(is_nearly_constant or is_solvable)


def histogram_gives_away(floor: Floor, counts: Array) -> bool:
    """Whether the mean and the standard deviation would undo the merging of bins: they settle two rare values."""
    return bool(counts[-1] < floor.rows and 0 < np.count_nonzero(floor.is_small(counts)) <= 2)
