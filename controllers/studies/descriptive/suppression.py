"""Which counts to withhold from a table of strata by categories, whose sums in both directions are shown.

Small cells are withheld, and so many others that whatever follows from the sums is again 0 or reaches the floor.
"""

from dataclasses import dataclass

import numpy as np

from ..floor import WITHHELD
from .steps import Array, Floor, Steps


@dataclass(frozen=True)
class Counts:
    """Totals, with WITHHELD in place of some."""

    overall: Array
    """For each category, and last for all together."""
    strata: Array
    """The same for each stratum."""


def suppress(floor: Floor, table: Array) -> Steps[Counts]:
    """What may be shown of `table`, which is from `Floor.counts` and leaves out the rows without a value."""
    shown = np.full((1 + len(table), table.shape[1] + 1), WITHHELD)
    if not (yield from floor.anywhere(floor.is_small(table.sum()))):
        # Strata with few values are withheld whole. Only their sum follows from the others: the last line here.
        is_thin = yield from hidden_cells(floor, table.sum(axis=1))
        merged = np.vstack([table[~is_thin], table[is_thin].sum(axis=0)])
        cells = np.vstack([table.sum(axis=0), merged])
        is_hidden = np.column_stack([(yield from _hidden_in(floor, merged)), np.zeros(len(cells), dtype=bool)])[:-1]
        totals = yield from floor.pooled(np.where(is_hidden, 0, np.column_stack([cells, cells.sum(axis=1)])[:-1]))
        shown[np.append(True, ~is_thin)] = np.where(is_hidden, WITHHELD, totals)
    return Counts(shown[0], shown[1:])


def _hidden_in(floor: Floor, table: Array) -> Steps[Array]:
    """Which cells to withhold: first of the sum of all lines, then of each. No line may have a small sum."""
    overall = table.sum(axis=0)
    is_rare = yield from hidden_cells(floor, overall)
    # Categories that are withheld overall are so in each stratum. There only their sum follows: the last column here.
    merged = np.column_stack([table[:, ~is_rare], table[:, is_rare].sum(axis=1)])
    in_block = yield from _hidden_block(floor, merged)
    is_hidden = np.ones(table.shape, dtype=bool)
    is_hidden[:, ~is_rare] = in_block[:, :-1]
    return np.vstack([is_rare, is_hidden])


def hidden_cells(floor: Floor, counts: Array) -> Steps[Array]:
    """Which of `counts` to withhold, given their sum."""
    is_hidden = yield from floor.anywhere(floor.is_small(counts))
    while is_hidden.any() and not is_hidden.all():
        if not (yield from floor.anywhere(_gives_away(floor, counts[is_hidden]))):
            break
        is_hidden[(yield from _cheapest(floor, counts, is_hidden))] = True
    return is_hidden


def _hidden_block(floor: Floor, table: Array) -> Steps[Array]:
    """Withholds all cells where some lines and some columns cross, such that no sum within that block is small.

    Each cell of the block can then vary by at least the floor without a change to any sum.
    """
    is_small = yield from floor.anywhere(floor.is_small(table))
    lines, columns = np.asarray(is_small.any(axis=1)), np.asarray(is_small.any(axis=0))
    while lines.any():
        block = table[np.ix_(lines, columns)]
        is_thin = [floor.is_small(block.sum(axis=1)).any(), floor.is_small(block.sum(axis=0)).any()]
        needs_column, needs_line = yield from floor.anywhere(is_thin)
        if needs_column:
            thin_lines = table[lines][floor.is_small(block.sum(axis=1))]
            columns[(yield from _cheapest(floor, thin_lines.sum(axis=0), columns))] = True
        elif needs_line:
            thin_columns = table[:, columns][:, floor.is_small(block.sum(axis=0))]
            lines[(yield from _cheapest(floor, thin_columns.sum(axis=1), lines))] = True
        else:
            break
    return np.outer(lines, columns)


def _gives_away(floor: Floor, hidden: Array) -> bool:
    """Whether the sum of `hidden` is small, or so low that each of them must be 1."""
    return bool(floor.is_small(hidden.sum()) or hidden.max() == 1)


def _cheapest(floor: Floor, counts: Array, is_taken: Array) -> Steps[int]:
    """The next cell to withhold: the smallest that is not 0, or the first if the totals are not known."""
    free = np.flatnonzero(~is_taken)
    has_rows = yield from floor.anywhere(counts[free] > 0)
    useful = free[has_rows] if has_rows.any() else free
    return int(useful[np.argmin(counts[useful])] if floor.is_secure else useful[0])
