"""Pearson's correlation of each two columns, over the rows that have both."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from . import site_rows
from .numeric_column import Described
from .steps import Floor, Question, Steps, total

MAX_COLUMNS = 60

_SMALL_CELL = "fewer rows than min_cell have both numbers, or have one combination of values"
_FEW_GAPS = "fewer rows than min_cell lack a number, and the sums would show their other values to the sites"


@dataclass(frozen=True)
class Correlations:
    """Each pair of columns is in one of the two, unless its correlation is not defined."""

    values: dict[tuple[str, str], float]
    withheld: dict[tuple[str, str], str]


def correlate(floor: Floor, described: dict[str, Described]) -> Steps[Correlations]:
    """Correlates those columns whose standard deviation is shown and is not 0."""
    shown = {name: column.figures[None].shown for name, column in described.items()}
    names = [name for name in described if shown[name]["std"]]
    result = Correlations({(name, name): 1.0 for name in names}, {})
    if len(names) < 2:
        return result

    # The correlation of two columns with two values each settles their table of four cells.
    values = [described[name].two_values or (None,) for name in names]
    classes = [[name, value] for name, held in zip(names, values, strict=True) for value in held]
    owners = np.repeat(range(len(names)), [len(held) for held in values])
    cells = yield from floor.counts(Question(site_rows.pair_counts, (classes,)))
    is_small = np.zeros((len(names), len(names)), dtype=bool)
    np.logical_or.at(is_small, np.ix_(owners, owners), floor.is_small(cells))
    is_small = yield from floor.anywhere(is_small)

    # A column is summed over other rows for each partner. Two such sums must not differ by a few rows.
    differing = yield from floor.counts(Question(site_rows.differing_rows, (names,)))
    is_close = yield from floor.anywhere(floor.is_small(differing))
    partners = [[index] for index in range(len(names))]
    pairs = []
    for x, y in combinations(range(len(names)), 2):
        if is_small[x, y]:
            result.withheld[names[x], names[y]] = _SMALL_CELL
        elif is_close[x, y, partners[x]].any() or is_close[y, x, partners[y]].any():
            result.withheld[names[x], names[y]] = _FEW_GAPS
        else:
            pairs.append((x, y))
            partners[x].append(y)
            partners[y].append(x)
    if not pairs:
        return result

    means, stds = ([shown[name][figure] for name in names] for figure in ("mean", "std"))
    sums = yield from total(Question(site_rows.products, (names, means, stds, np.array(pairs))))
    for (x, y), pair_sums in zip(pairs, sums.T.tolist(), strict=True):
        if (value := _pearson(*pair_sums)) is not None:
            result.values[names[x], names[y]] = result.values[names[y], names[x]] = value
    return result


def _pearson(count: float, x: float, y: float, xx: float, yy: float, xy: float) -> float | None:
    if count < 2:
        return None
    spread_x, spread_y = xx - x * x / count, yy - y * y / count
    if spread_x <= 1e-13 * xx or spread_y <= 1e-13 * yy:
        return None  # One column is constant in these rows, but for rounding.
    return max(-1.0, min(1.0, (xy - x * y / count) / math.sqrt(spread_x * spread_y)))
