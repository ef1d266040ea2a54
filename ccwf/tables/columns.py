"""A column of text becomes numbers, text or levels. The errors name the column and the row, and quote no cell."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped]

from ..errors import Error, listing, outline, shareable
from ..logs import log
from .cells import USUAL_MISSING, Cells, TableFile, name_key
from .site import Kind

Mask: TypeAlias = "pd.Series[bool]"

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_NUMBER_WITH_MARKS = r"[-+]?[0-9]+(?:[.,' ][0-9]{3})*[.,][0-9]+(?:[eE][-+]?[0-9]+)?"
_POINT_FOR_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}"
_BOOLEANS = {"true": "1", "false": "0"}


class Column:
    """One column's cells, and the ways to read them."""

    def __init__(
        self, name: str, cells: Cells, source: TableFile, named_by_job: bool, shares_rows: bool = True
    ) -> None:
        self._shares_rows = shares_rows
        self._name = name
        # A name that only the file gives stays at the site, since a table may have a column for each patient.
        self._shared_name = repr(name) if named_by_job else f"number {cast(int, cells.frame.columns.get_loc(name)) + 1}"
        self._source = source
        self._decimal = cells.decimal
        self._stored = cells.frame[name] if cells.is_typed else None
        self._cells = cells

    # Each of these takes a pass over the cells as text, which `_plain_numbers` does without.

    @cached_property
    def _text(self) -> "pd.Series[str]":
        return self._cells.text(self._name)

    @cached_property
    def _folded(self) -> "pd.Series[str]":
        return self._text.str.lower()

    @cached_property
    def _numerals(self) -> "pd.Series[str]":
        return self._with_point(self._text)

    @cached_property
    def _is_numeral(self) -> Mask:
        return self._numerals.str.fullmatch(_NUMBER).astype(bool)

    @cached_property
    def _is_missing(self) -> Mask:
        words, codes = self._for_missing()
        is_missing = self._folded.isin(words)
        return is_missing | _floats(self._numerals, self._is_numeral).isin(codes) if codes else is_missing

    @cached_property
    def _is_number(self) -> Mask:
        return self._is_numeral & ~self._is_missing

    def read(self, kind: Kind) -> "pd.Series[Any]":
        if kind is None:
            values = self._as_found()
            self._require_one_spelling(values)
            return values
        if kind is float:
            return self._as_numbers()
        if kind is str:
            return self._as_text()
        assert not isinstance(kind, type)
        return self._as_levels(kind)

    def read_for_study(self, kind: Kind) -> "pd.Series[Any]":
        """As floats, or as a Categorical of the file's spellings. It is the same whether the file is CSV or Parquet."""
        if kind in (None, float) and (numbers := self._plain_numbers()) is not None:
            return numbers
        if kind is not None and kind is not str:
            return self.read(kind)
        is_numeral = self._is_number | self._text.str.fullmatch(_NUMBER_WITH_MARKS).astype(bool)
        if (self._folded.isin(_BOOLEANS) | is_numeral | self._is_missing).all() or (kind is None and is_numeral.any()):
            numbers = self._as_numbers(or_levels=kind is None)
            return numbers if kind is None else numbers.astype("category")
        self._require_clear_missing()
        return self._numerals.where(self._is_number, self._text).mask(self._is_missing).astype("category")

    def read_cell_by_cell(self, kind: Kind) -> "pd.Series[Any]":
        """For a `private_sum`, where no cell may fail the job or change how another is read. A bad one is missing."""
        if kind is str:
            return self._text.astype(object).mask(self._is_missing)
        if kind is float:
            # Where the decimal mark is open, either will do. To infer it, one cell would have to speak for the others.
            numerals = self._numerals.str.replace(",", ".", regex=False) if self._decimal is None else self._numerals
            numerals = numerals.mask(self._folded.isin(_BOOLEANS), self._folded.replace(_BOOLEANS))
            numbers = _floats(numerals, numerals.str.fullmatch(_NUMBER).astype(bool) & ~self._is_missing)
            values: pd.Series[Any] = numbers.mask(numbers.abs() == np.inf)
        else:
            assert isinstance(kind, Sequence)
            values = self._as_levels(kind, others_are_missing=True)
        if (is_bad := values.isna() & ~self._is_missing).any():
            problem = "is no number" if kind is float else "is none of the job's levels"
            log.warning(f"{self._fault(is_bad, problem)} It counts as missing.")  # which stays at the site
        return values

    def require_complete(self, values: "pd.Series[Any]") -> None:
        if values.isna().any():
            raise self._fault(values.isna(), "has no value, and this job needs one. Fill it in, or remove the row")

    def holds(self, values: "pd.Series[Any]") -> tuple[str | None, str | None]:
        """What `read(None)` found: numbers or text, and the letter case of labels. None where the rows do not tell."""
        if values.isna().all():
            return None, None
        if pd.api.types.is_numeric_dtype(values):
            return "numbers", None
        labels = self._text[values.notna()]
        if self._is_number.any() or labels.is_unique:  # ids, which need not look alike at two sites
            return "text", None
        labels = labels.drop_duplicates()
        is_lower = (labels == labels.str.lower()).all()
        is_upper = (labels == labels.str.upper()).all()
        if is_lower and is_upper:  # no letters
            return "text", None
        return "text", "lower case" if is_lower else "upper case" if is_upper else "mixed case"

    def _require_one_spelling(self, values: "pd.Series[Any]") -> None:
        """The job's code would take `Male` and `male` for two labels."""
        if pd.api.types.is_numeric_dtype(values):
            return
        is_respelled = self._folded.duplicated() & ~self._text.duplicated() & values.notna()
        if is_respelled.any():
            problem = "differs from an earlier row only in letter case"
            remedy = "In `columns` of ctx.table, give its levels, or str to keep both"
            raise self._fault(is_respelled, f"{problem}. {remedy}")

    def _plain_numbers(self) -> "pd.Series[float] | None":
        """What `_as_numbers` gives, several times as fast. None unless it is plain that the column has no fault."""
        words, codes = self._for_missing()
        if self._stored is not None:
            if self._stored.dtype not in (np.float64, np.int64):
                return None
            numbers = self._stored.astype("float64")
        elif self._decimal == ".":
            parsed = _parsed(self._text, 0)
            if parsed is None:
                is_word = self._text.isin([*words, *(word.upper() for word in words if word.isascii())])
                parsed = _parsed(self._text.mask(is_word), int(is_word.sum()))
            if parsed is None:
                return None
            numbers = parsed
        else:
            return None
        if np.isinf(numbers).any():
            return None
        return numbers.mask(numbers.isin(codes)) if codes else numbers

    def _as_found(self) -> "pd.Series[Any]":
        # The type of its first value, since text may be stored in several ways.
        if self._stored is not None and any(not isinstance(value, str) for value in self._stored.dropna().head(1)):
            return self._stored.mask(self._is_missing) if self._is_missing.any() else self._stored
        if self._is_number.any() and (self._is_number | self._is_missing).all():
            # Parquet says what is text, and a float would change an id of 16 digits.
            is_whole = self._numerals.str.lstrip("+-").str.isdigit()
            if self._stored is not None or (is_whole & (self._numerals.str.len() >= 16)).any():
                return self._as_text()
            if not self._is_missing.any() and is_whole.all():
                return self._as_numbers().astype("int64")
        if (self._folded.isin(_BOOLEANS) | self._is_missing).all():
            return self._as_numbers()
        if self._is_number.any() or self._text.str.fullmatch(_NUMBER_WITH_MARKS).any():
            return self._as_numbers()
        return self._as_text()

    def _as_numbers(self, or_levels: bool = False) -> "pd.Series[float]":
        if (self._folded.isin(_BOOLEANS) | self._is_missing).all():
            return _floats(self._folded.replace(_BOOLEANS), ~self._is_missing)
        if (is_other := ~self._is_number & ~self._is_missing).any():
            raise self._no_number(is_other, or_levels)
        has_point = self._is_number & self._text.str.contains(".", regex=False)
        if (
            self._decimal is None
            and has_point.any()
            and self._text[has_point].str.fullmatch(_POINT_FOR_THOUSANDS).all()
        ):
            problem = "has a point that may mark decimals or thousands. If it is thousands, save the file without them"
            raise self._fault(has_point, problem, 'If it is decimals, set `decimal: "."`')
        numbers = _floats(self._numerals, self._is_number)
        if (is_infinite := numbers.abs() == np.inf).any():
            raise self._fault(is_infinite, "is too large a number")
        return numbers

    def _no_number(self, is_other: Mask, or_levels: bool) -> Error:
        row = is_other.idxmax()
        if re.fullmatch(_NUMBER_WITH_MARKS, self._text[is_other].iloc[0]):
            problem = "has another decimal mark than expected, or a mark between thousands, which has to go"
            mark = "." if self._decimal == "," else ","
            return self._fault(is_other, problem, f'For the decimal mark, set `decimal: "{mark}"`')
        remedy = "If it stands for a missing value, list it under `missing`"
        if row == self._text.index[0] and self._stored is None:
            remedy = (
                f"If the row holds units, set `skip: {row}` and `header` to a list of the columns' names; "
                "if the cell stands for a missing value, list it under `missing`. These go"
            )
        for_job = ". If the column holds levels, list it under the study's `categorical`" * or_levels
        return self._fault(is_other, f"is no number, in a column of numbers{for_job}", remedy)

    def _require_clear_missing(self) -> None:
        is_word = self._is_missing & (self._text != "")
        if self._source.settings.missing is None and is_word.any():
            remedy = "List it under `missing`, or set `missing: []`,"
            raise self._fault(is_word, "has a word that may be text, or may stand for a missing value", remedy)

    def _as_text(self) -> "pd.Series[str]":
        self._require_clear_missing()
        return self._text.astype(object).mask(self._is_missing).infer_objects()

    def _as_levels(self, levels: Sequence[object], others_are_missing: bool = False) -> "pd.Series[Any]":
        """A level that the job names is never taken for a missing value."""
        codes = {_level_key(str(level)): code for code, level in enumerate(levels)}
        if len(codes) < len(levels):
            raise Error(f"two levels of the column {self._name!r} differ only in their spelling")
        spelled = self._numerals.where(self._is_number, self._text)
        found = spelled.map({text: codes.get(_level_key(text), -1) for text in spelled.unique()}).astype("int64")
        if not others_are_missing and (is_other := (found < 0) & ~self._is_missing).any():
            problem = "is none of the job's levels"
            remedy = "If it stands for a missing value, list it under `missing`"
            named = f"{problem}, which are {listing([repr(level) for level in levels])}"
            # The job's code may have taken its levels from the data.
            raise shareable(self._fault(is_other, named, remedy), outline(self._fault(is_other, problem, remedy)))
        return pd.Series(pd.Categorical.from_codes(found, pd.Index(list(levels))), index=found.index)

    def _for_missing(self) -> tuple[list[str], list[float]]:
        """The words, in lower case, and the numbers that stand for a missing value. So -99 also stands for -99.0."""
        given = self._source.settings.missing
        words = USUAL_MISSING if given is None else [str(word).strip().lower() for word in given]
        return ["", *words], [float(word) for word in words if re.fullmatch(_NUMBER, word)]

    def _with_point(self, text: "pd.Series[str]") -> "pd.Series[str]":
        """Numbers as Python spells them. Under a decimal comma, a cell with a point is no number."""
        text = text.str.replace("\N{MINUS SIGN}", "-", regex=False)
        if self._decimal == ",":
            return text.str.replace(".", "_", regex=False).str.replace(",", ".", regex=False)
        return text

    def _fault(self, is_wrong: Mask, problem: str, remedy: str = "") -> Error:
        """The number of wrong rows stays at the site, since it may count a few patients."""
        row = f"row {is_wrong.idxmax()}"
        others = f" (and {count:,} more)" if (count := int(is_wrong.sum()) - 1) else ""
        whole = self._source.fault(f"column {self._name!r}, {row}{others}, {problem}", remedy)
        shared = self._source.fault(
            f"column {self._shared_name}, {row if self._shares_rows else 'in a row'}, {problem}", remedy
        )
        return shareable(whole, outline(shared))


def _parsed(text: "pd.Series[str]", missing: int) -> "pd.Series[float] | None":
    """The cells as floats. None unless all but the `missing` ones are numbers."""
    try:
        numbers: pd.Series[float] = pd.Series(np.asarray(pa.array(text).cast(pa.float64())), text.index)
    except ValueError:
        return None
    return numbers if numbers.isna().sum() == missing else None


def _floats(numerals: "pd.Series[str]", is_number: Mask) -> "pd.Series[float]":
    """By pyarrow's parser, which gives the nearest float; that of pandas may be off in the last digit."""
    return numerals.where(is_number, "nan").astype("float64[pyarrow]").astype("float64")


def _level_key(text: str) -> str | float:
    key = name_key(text)
    key = _BOOLEANS.get(key, key)
    return float(key) if re.fullmatch(_NUMBER, key) else key
