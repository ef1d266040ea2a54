"""The floor on the groups of rows that a model's sums tell apart.

The sum of a product of two columns runs over the rows in which neither is 0, so the information matrix holds the
two-way tables of a model's columns. Each group, and each overlap of two groups, must be empty or reach the floor.

A categorical column has a group for each level. A column of numbers has up to three: the rows that are not 0, and
those on either side of its mean if all rows on the other side have one value. So 0/1 and 1/2 count as levels.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np
import numpy.typing as npt

from ..study import Refusal, StudyClient
from ..table import Table
from .newton import Floats

Counts: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]

_BLOCK = 2**16  # rows that are counted at once, which a float32 does exactly


class Grouping(TypedDict):
    """How the sites divide their rows."""

    columns: list[str]
    sides: dict[str, Any]
    """For columns of numbers: the mean, and whether the rows below it and those above it are groups.

    With None each site finds those from its own rows. Columns that are left out have no such groups.
    """


async def require_large_cells(client: StudyClient, predictors: Sequence[str], outcome: str, *, is_event: bool) -> None:
    """Raise a Refusal unless all groups are large enough. Each sum is made only once those before it have passed.

    Of an outcome that `is_event` only the events count, since no sum runs over the censored rows.
    """
    columns = [*predictors, outcome]
    levels = client.schema.levels
    owners = [name for name in columns for _ in range(len(levels[name]) if name in levels else 3)]
    numbers = [name for name in (predictors if is_event else columns) if name not in levels]

    async def require_large_groups(label: str, grouping: Grouping) -> None:
        is_small = await client.too_small(label, await client.compute(count_groups, grouping))
        if is_small.any():
            name = owners[int(is_small.argmax())]
            what = f"a level of {name!r} has" if name in levels else f"{name!r} has one value in all but"
            remedy = "Merge levels in the tables, or leave the column out" if name in levels else "Leave the column out"
            if name == outcome:
                remedy = "This outcome needs more rows"
            raise below_floor(client, what, remedy)

    await require_large_groups("levels", Grouping(columns=columns, sides={}))
    sides = await _pooled_sides(client, numbers) if client.settings.secure and numbers else dict.fromkeys(numbers)
    grouping = Grouping(columns=columns, sides=sides)
    await require_large_groups("sides", grouping)
    is_small = await client.too_small("overlaps", await client.compute(count_overlaps, grouping))
    if is_small.any():
        first, second = (owners[places[is_small][0]] for places in np.triu_indices(len(owners), 1))
        leave_out = repr(first) if second == outcome else "one of them"
        remedy = f"Leave {leave_out} out, or merge levels in the tables"
        if first in numbers or second in numbers:
            remedy += ". In a column of numbers, the rows that are not 0, or not of its usual value, count as a level"
        raise below_floor(client, f"a cell in the table of {first!r} by {second!r} has", remedy)


def below_floor(client: StudyClient, what: str, remedy: str) -> Refusal:
    """Make the refusal for a count that is too small. It names neither the count, nor a level, nor a site."""
    where = ""
    if not client.settings.secure:
        where = " at one of the sites"
        remedy += ". In a secure job, which takes three sites, only the total over the sites counts"
    count = f"fewer than {client.floor} complete rows{where} (min_cell)"
    return Refusal(f"{what} {count}, and the fit would show them. {remedy}")


async def _pooled_sides(client: StudyClient, numbers: list[str]) -> dict[str, Any]:
    sums = (await client.total("sums of numbers", sum_numbers, numbers))["sums"]
    means = dict(zip(numbers, (sums / client.rows).tolist(), strict=True))
    varied = (await client.total("varied sides", find_varied_sides, means))["varied"]
    return {name: [means[name], not above, not below] for name, (below, above) in zip(numbers, varied, strict=True)}


# At each site, in the executor's process.


def sum_numbers(table: Table, names: list[str]) -> dict[str, Floats]:
    return {"sums": np.array([table.numbers[name].sum() for name in names])}


def find_varied_sides(table: Table, means: dict[str, float]) -> dict[str, Mask]:
    return {"varied": np.array([_varied_sides(table.numbers[name], mean) for name, mean in means.items()])}


def count_groups(table: Table, grouping: Grouping) -> Counts:
    return np.array([np.count_nonzero(group) for group in _groups(table, grouping)], np.int64)


def count_overlaps(table: Table, grouping: Grouping) -> Counts:
    """The rows that each pair of groups has in common."""
    groups = list(_groups(table, grouping))
    used = [place for place, group in enumerate(groups) if group.any()]
    overlaps = np.zeros((len(groups), len(groups)), np.int64)
    for first in range(0, table.rows if used else 0, _BLOCK):
        block = np.array([groups[place][first : first + _BLOCK] for place in used], np.float32)
        overlaps[np.ix_(used, used)] += (block @ block.T).astype(np.int64)
    return overlaps[np.triu_indices(len(groups), 1)]


def _groups(table: Table, grouping: Grouping) -> Iterator[Mask]:
    """Yield the same number of groups at each site. One that does not apply is empty."""
    empty = np.zeros(table.rows, bool)
    for name in grouping["columns"]:
        if name in table.schema.levels:
            yield from (table.codes[name] == code for code in range(len(table.schema.levels[name])))
            continue
        values = table.numbers[name]
        sides = grouping["sides"].get(name, (0.0, False, False)) or _own_sides(values)
        mean, is_below_a_group, is_above_a_group = sides
        yield values != 0
        yield values <= mean if is_below_a_group else empty
        yield values > mean if is_above_a_group else empty


def _own_sides(values: Floats) -> tuple[float, bool, bool]:
    mean = float(values.mean()) if len(values) else 0.0
    below, above = _varied_sides(values, mean)
    return mean, not above, not below


def _varied_sides(values: Floats, mean: float) -> tuple[bool, bool]:
    """Whether the rows up to the mean have several values, and whether those above it have."""
    if not len(values):
        return False, False
    is_above = values > mean
    return bool((~is_above & (values != values.min())).any()), bool((is_above & (values != values.max())).any())


CELL_FUNCTIONS = (sum_numbers, find_varied_sides, count_groups, count_overlaps)
