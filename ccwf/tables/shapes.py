"""The check that all sites get a table alike, where the job's code takes it as the file has it.

Code that calls `to_numpy()`, or compares a label with "male", would otherwise train a wrong model with no error. A site
cannot see the others' files, so each describes its own to the server, which compares the descriptions.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Self

from msgspec import Struct, structs

MAX_COLUMNS = 2000  # that are compared, so that a description fits into one message
_NAMES = "Give ctx.table the names as `columns`, which finds them in any order and letter case"
_TYPES = "In `columns` of ctx.table, give it as float, str or a list of levels"


class ColumnShape(Struct, frozen=True, array_like=True):
    """How a site's file has a column. It quotes no cell."""

    key: str
    """What all spellings of its name have in common."""
    place: int
    """Counted from 1."""
    spelling: str | None
    """None if the job has named the columns, and so has settled their order and spelling."""
    holds: str | None
    """Numbers or text. None if it is empty."""
    case: str | None
    """The letter case of its labels, if it has any."""
    filled: int = 0
    """How many rows have a value. This is only for the site's gate, which sets it to 0."""


class TableShape(Struct, frozen=True, tag=True):
    """A site's description of one table, for the server. Tables with the same `key` have the same columns."""

    site: str
    key: str
    columns: tuple[ColumnShape, ...]
    names: tuple[str, ...]
    """Of the columns, for an error's text. Empty unless the site shares its logs."""

    @classmethod
    def of(cls, site: str, columns: Sequence[ColumnShape], with_names: bool) -> Self:
        """Describe a table with digests in place of its columns' names, which may be those of patients."""
        header = repr(sorted(column.key for column in columns))
        key = _digest(header)
        secret = _digest(f"secret {header}")  # so that one name cannot be guessed without all the others
        shown = sorted(columns, key=lambda column: column.key)[:MAX_COLUMNS]
        hidden = tuple(
            structs.replace(
                column, key=_digest(secret + column.key), spelling=column.spelling and _digest(secret + column.spelling)
            )
            for column in shown
        )
        return cls(site, key, hidden, tuple((column.spelling or column.key)[:100] for column in shown if with_names))


class TableComparison:
    """The server's record of how the sites have described a job's tables, in which it looks for differences."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str, str], tuple[str, object]] = {}  # the site that told first, and what

    def difference(self, site: str, table: TableShape) -> str | None:
        """The error, if the table differs from one with the same columns that came earlier."""
        names = dict(enumerate(table.names))
        for index, column in enumerate(table.columns):
            for aspect, value, wording, remedy in _aspects(column):
                other, earlier = self._first.setdefault((table.key, column.key, aspect), (site, value))
                if value != earlier:
                    name = repr(names[index]) if index in names else column.place
                    where = f"another table at {site}" if other == site else f"that at {other}"
                    problem = wording.format(value, earlier)
                    return f"column {name} of the table at {site} {problem} in {where}. {remedy}."
        return None


def _aspects(column: ColumnShape) -> Iterator[tuple[str, object, str, str]]:
    """What must be the same everywhere, its value, the wording of two values, and the remedy."""
    if column.spelling is not None:
        yield "place", column.place, "is in place {}, but in place {}", _NAMES
        yield "spelling", column.spelling, "has its name spelled otherwise than", _NAMES
    if column.holds is not None:
        yield "holds", column.holds, "holds {}, but {}", _TYPES
    if column.case is not None:
        yield "case", column.case, "has its labels in {}, but in {}", _TYPES


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
