"""The columns that a study wants, and what the sites have agreed them to be."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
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
_DIGITS = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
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


def spellings_of(name: str) -> tuple[str, str, str]:
    """The ways to show a name, the best first: as it is written, in lower case, and as its key."""
    written = " ".join(unicodedata.normalize("NFC", name).split())
    return written, written.lower(), column_key(name)


def first_shared(spellings: Iterable[Sequence[str]]) -> int:
    """The place of the best spelling that all have in common, given each one's `spellings_of` or their digests."""
    return next((place for place, alike in enumerate(zip(*spellings, strict=True)) if len(set(alike)) == 1), -1)


def one_spelling(labels: Sequence[str]) -> Level:
    """How to show the level that all `labels` stand for. Neither their order nor their number matters."""
    if _NUMBER.fullmatch(key := level_key(labels[0])):
        return key
    return spellings_of(labels[0])[first_shared(map(spellings_of, labels))]


def in_order(keys: Iterable[str]) -> tuple[str, ...]:
    """Numbers by their size, and then text, in which "5 mg" comes before "10 mg"."""

    def rank(key: str) -> tuple[bool, list[str | float], str]:
        if _NUMBER.fullmatch(key):
            return False, [float(key)], key
        return True, [float(part) if place % 2 else part for place, part in enumerate(_DIGITS.split(key))], key

    return tuple(sorted(keys, key=rank))
