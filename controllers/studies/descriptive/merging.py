"""Merges the cells of a grid until none has a small count: a histogram's bins, and a curve's intervals.

It starts from the whole grid and cuts it near the middle, then each part likewise. Filling cells from one end would be
simpler, but would put each cut at the value of the row that filled the cell, and would sum every cell on the way.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from .steps import Array, Floor, Steps, together

Cumulative: TypeAlias = Callable[[list[int]], Steps[Array]]
"""Gives `Floor.counts` of the rows before each of some places in the grid, with a line for each series of counts."""

_COARSE, _FINE = 8, 32


def cuts(floor: Floor, cumulative: Cumulative, start: int, end: int, parts: int = _COARSE) -> Steps[list[int]]:
    """The places between `start` and `end` at which to cut. No series may have a small count in the whole."""
    from_middle = sorted(range(1, parts), key=lambda part: abs(2 * part - parts))
    places = [start + ((end - start) * part + parts // 2) // parts for part in from_middle]
    places = [place for place in dict.fromkeys(places) if start < place < end]
    if not places:
        return []
    counts = yield from cumulative([start, *places, end])
    sides = np.array([counts[:, 1:-1] - counts[:, :1], counts[:, -1:] - counts[:, 1:-1]])
    is_small = floor.is_small(sides).any(axis=(0, 1))
    is_full = np.full(len(places), sides[..., 0].sum() >= _COARSE * floor.rows)
    flags = yield from floor.anywhere([is_small, *np.asarray(sides.any(axis=1) & ~is_small), is_full])
    is_refused, has_before, has_after, is_full = flags
    # Cutting off empty parts would close in on the first and last value of a cell.
    allowed = np.flatnonzero(~is_refused & has_before & has_after)
    if not allowed.size:
        tries_again = parts == _COARSE < end - start and is_full[0]
        return (yield from cuts(floor, cumulative, start, end, _FINE)) if tries_again else []
    place = places[allowed[0]]

    def within(side: int, start: int, end: int) -> Steps[list[int]]:
        if floor.is_secure and sides[side, :, allowed[0]].sum() < 2 * floor.rows:
            return []
        return (yield from cuts(floor, cumulative, start, end))

    before, after = yield from together([within(0, start, place), within(1, place, end)])
    return [*before, place, *after]
