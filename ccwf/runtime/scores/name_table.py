"""A table of fixed size whose sum over the sites says how many report each metric, and not which.

It is an invertible Bloom lookup table. A site adds each of its entries into one cell of each of three rows, by the
entry's key. A cell of the total that holds only one key gives that key's figures. Taking those out of the key's other
cells frees further ones, until all are read. If that gets stuck, the sites make a sum of a larger table.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ...workflow.pooling.ranks import Counts
from ..sums.slots import hash_of

KEY_BITS = 80
SIZES = (32, 256, 2048, 16384)  # cells in a row, in the order in which they are tried. Each holds about two keys
_ROWS = 3
_HEAD = 4  # numbers of a cell before the figures: its entries, and the sums of their checks and their keys' two halves
_HALF = KEY_BITS // 2  # bits, which leave room in 64 for the sum over many sites and entries


def table_of(entries: Mapping[int, Sequence[int]], size: int, figures: int) -> Counts:
    """A site's table. `entries` has so many `figures` for each key."""
    table = np.zeros((_ROWS * size, _HEAD + figures), np.int64)
    for key, own in entries.items():
        check, cells = _check_and_cells(key, size)
        table[cells] += [1, check, *divmod(key, 1 << _HALF), *own]
    return table


def entries_in(total: Counts) -> dict[int, list[int]] | None:
    """For each key, the number of its entries and the sums of their figures. None if the table was too small."""
    table = total.copy()
    size = len(table) // _ROWS
    found: dict[int, list[int]] = {}
    to_read = np.flatnonzero(table[:, 0]).tolist()
    while to_read and len(found) < len(table):
        cell = to_read.pop()
        count, checks, high, low, *figures = table[cell].tolist()
        keys = (high << _HALF) + low
        if count > 0 and keys % count == 0:
            check, cells = _check_and_cells(keys // count, size)
            if checks == check * count and cell in cells:
                found[keys // count] = [count, *figures]
                table[cells] -= table[cell].copy()
                to_read += cells
    return None if table.any() else found


def _check_and_cells(key: int, size: int) -> tuple[int, list[int]]:
    check, *places = np.frombuffer(hash_of("cells", hex(key), size), "<u8").tolist()
    return check >> 64 - _HALF, [row * size + place % size for row, place in enumerate(places)]
