"""The columns that a study wants, and what the sites have agreed them to be."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self, TypeAlias

Level: TypeAlias = str
Indicator: TypeAlias = str | dict[str, Level]
"""A column of 0 and 1, or `{column: level}`."""

MAX_COLUMNS = 1000
MAX_FOUND_LEVELS = 40
MAX_NAMED_LEVELS = 200
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?")
_BOOLEANS = {"true": "1", "false": "0"}


class ColumnKind(Enum):
    """What a study makes of a column."""

    ANY = auto()
    """Levels if it holds text or is listed in `categorical`, and else numbers."""
    NUMBERS = auto()
    LEVELS = auto()
    INDICATOR = auto()
    """The numbers 0 and 1."""


@dataclass(frozen=True)
class Variable:
    """One column that a study wants."""

    name: str
    kind: ColumnKind = ColumnKind.ANY
    level: Level | None = None
    """For an indicator, the level that stands for 1, if the column does not hold 0 and 1 itself."""

    @classmethod
    def indicator(cls, given: Indicator) -> Self:
        if isinstance(given, str):
            return cls(given, ColumnKind.INDICATOR)
        if len(given) != 1:
            return cls("", ColumnKind.INDICATOR)  # which `Study.check` reports
        [(name, level)] = given.items()
        return cls(name, ColumnKind.INDICATOR, level)


@dataclass(frozen=True)
class Schema:
    """The columns of a study and their levels, the same at every site."""

    columns: tuple[str, ...]
    levels: Mapping[str, tuple[Level, ...]]
    """Of the categorical columns only. The first is the reference."""


def column_key(name: str) -> str:
    """What all spellings of a column's name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def same_column(one: str, other: str) -> bool:
    return column_key(one) == column_key(other)


def level_key(label: str) -> Level:
    """The one spelling of a level that does not depend on how a file was saved: `Male` is "male", and `1.0` is "1"."""
    key = column_key(label)
    key = _BOOLEANS.get(key, key)
    return repr(float(key) + 0.0).removesuffix(".0") if _NUMBER.fullmatch(key) else key  # the sum turns -0 into 0


def in_order(levels: Iterable[Level]) -> tuple[Level, ...]:
    """Numbers by their size, and then text."""
    return tuple(sorted(levels, key=lambda key: (0, float(key), key) if _NUMBER.fullmatch(key) else (1, 0, key)))
