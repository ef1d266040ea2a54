"""A file becomes cells under a checked header.

The errors leave the site, so they quote no cell and no message of a library. They give a column's name only once the
header is known to be one.
"""

import csv
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import csv as arrow_csv

from ..errors import Error, outline, shareable
from .settings import TableSettings

PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_CSV_BYTES = 2**28
USUAL_MISSING = ("na", "n/a", "#n/a", "nan", "null")
SKIP_OR_SEPARATOR = "`skip` to the number of lines above the header, or `separator`,"
ROW_LABELS = "column 1"  # pandas and R give their first column, of row labels, no name
_TEXT = pd.StringDtype("pyarrow")  # compact, and its methods do not loop in Python
_BATCH_CELLS = 2**17  # how many cells are held as Python objects at a time
_SEPARATORS = ",;\t|"
_PLAIN = bytes(range(ord("!"), ord("~") + 1)) + b"\r\n"  # ASCII, without spaces
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "gesamt", "summe", "somme")
_NO_NAME = re.compile(r"[\W_]*\d[\W\d_]*(e[-+]?\d+)?", re.IGNORECASE)  # a number or a date


@dataclass(frozen=True)
class TableFile:
    """A table's file, its settings, and the wording of what is wrong with it."""

    path: Path
    settings: TableSettings
    deployed: bool

    def fault(self, problem: str, remedy: str = "") -> Error:
        """`remedy` names a setting. The file's name stays at the site, since it may be a patient's."""

        def text(beside: str) -> str:
            place = "under `table` in the site's settings.yaml, or " if self.deployed else ""
            return f"{problem}." + (f" {remedy} {place}in a file {beside} beside it." if remedy else "")

        name = self.path.name
        unnamed = text("<its name>.yaml, such as table.csv.yaml,")
        return shareable(Error(f"{name}: {text(f'{name}.yaml')}"), f"a table: {unnamed}")


@dataclass(frozen=True)
class Cells:
    """A table before its columns have types."""

    frame: pd.DataFrame
    """Of a CSV file, text without outer spaces. The index is the row's number as a spreadsheet shows it."""
    decimal: str | None
    """None where the file makes either mark likely."""
    is_typed: bool = False
    """Whether the columns are as a Parquet file stores them."""

    def text(self, name: str) -> "pd.Series[str]":
        """One column as text, so that both kinds of file go through the same checks."""
        column = self.frame[name]
        if not self.is_typed:
            return column
        if column.dtype == object:  # it may hold bytes, which pandas would try to decode
            column = column.map(str, na_action="ignore")
        return column.astype(_TEXT).fillna("").str.strip()


def name_key(name: object) -> str:
    """What two spellings of one column or level have in common."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def read_cells(source: TableFile) -> Cells:
    return _parquet(source) if source.path.suffix.lower() in PARQUET_SUFFIXES else _csv(source)


def _parquet(source: TableFile) -> Cells:
    with source.path.open("rb") as file:  # given a name, pandas would follow a URL
        try:
            frame = pd.read_parquet(file, engine="pyarrow")
            _restore_long_integers(frame, file)
            frame = frame.reset_index(drop=not any(frame.index.names))
        except (OSError, ValueError, TypeError, NotImplementedError):
            raise source.fault("this is not a Parquet file, or it is damaged or repeats a column's name") from None
    names = [str(name).strip() for name in frame.columns]
    _check_distinct(names, source)
    return Cells(frame.set_axis(names, axis="columns").set_axis(range(1, len(frame) + 1)), ".", is_typed=True)


def _restore_long_integers(frame: pd.DataFrame, file: BinaryIO) -> None:
    """One missing value makes pandas read a column of integers as floats, in which ids of 16 digits run together."""
    floats = (place for place, dtype in enumerate(frame.dtypes) if dtype == np.float64)
    if places := [place for place in floats if (frame.iloc[:, place].abs() >= 2**53).any()]:
        exact = pd.read_parquet(file, engine="pyarrow", dtype_backend="numpy_nullable")
        for place in places:
            if pd.api.types.is_integer_dtype(column := exact.iloc[:, place]):
                frame.isetitem(place, column.array)


def _csv(source: TableFile) -> Cells:
    settings = source.settings
    if source.path.stat().st_size > MAX_CSV_BYTES:
        raise source.fault(f"it is larger than {MAX_CSV_BYTES >> 20} MiB. Save it as Parquet")
    separator = settings.separator or _separator(source)
    rows = _plain_rows(source, separator)
    if rows is None:
        batches = list(_batches(source, separator))
        if not batches:
            raise source.fault("it is empty" + " below the lines that `skip` leaves out" * bool(settings.skip))
        rows = _stripped(pd.concat(batches))
    if settings.separator is None and len(rows.columns) == 1 and rows[0].str.contains("[;\t|]").any():
        raise source.fault(f"row {rows.index[0]} has one cell, and later rows have more", f"Set {SKIP_OR_SEPARATOR}")
    if isinstance(settings.header, tuple):
        if len(settings.header) != len(rows.columns):
            problem = f"it has {len(rows.columns)} columns, and `header` names {len(settings.header)}"
            raise source.fault(problem, "Correct `header`, or set `separator`,")
        _check_distinct(list(settings.header), source)
        table = rows.set_axis(list(settings.header), axis="columns")
    else:
        table = _under_header(rows, source)
    if _ends_in_totals(table):
        problem = "looks like a row of totals. Remove it, or move it up if it is none"
        shared = source.fault(f"its last row {problem}")  # that row's number would count the patients
        raise shareable(source.fault(f"row {table.index[-1]} {problem}"), outline(shared))
    # Spreadsheets write semicolons where the comma is the decimal mark.
    return Cells(table, settings.decimal or (None if separator == ";" else "."))


def _separator(source: TableFile) -> str:
    header = next((line for line in _lines(source) if line.strip()), "")
    try:
        return csv.Sniffer().sniff(header[:4096], _SEPARATORS).delimiter
    except csv.Error:  # there is one column
        return ","


def _lines(source: TableFile) -> Iterator[str]:
    """The lines below those that `skip` leaves out."""
    encoding = source.settings.encoding or "utf-8"
    try:
        with source.path.open(encoding=encoding) as file:
            for line in islice(file, source.settings.skip, None):
                if "\0" in line:
                    raise UnicodeError
                yield unicodedata.normalize("NFC", line.lstrip("\ufeff"))  # macOS may store accents apart from letters
    except UnicodeError:
        raise source.fault(
            f"this is not {encoding} text. A workbook or an archive has to be saved as CSV",
            "For other text, set `encoding`, such as to cp1252 or utf-16,",
        ) from None


def _stripped(rows: pd.DataFrame) -> pd.DataFrame:
    stripped: pd.DataFrame = rows.apply(lambda column: column.str.strip())
    return stripped


def _plain_rows(source: TableFile, separator: str) -> pd.DataFrame | None:
    """What `_rows` finds, several times as fast. None unless all below the first line is plain ASCII.

    pyarrow only splits each line at each separator. A row that does not fit, or a quote that is not one of a pair
    around a whole cell, leaves the file to `_rows`.
    """
    if source.settings.encoding or source.settings.skip or separator not in _SEPARATORS:
        return None
    with source.path.open("rb") as file:
        line, body = file.readline(), file.read()
    others = body.translate(None, _PLAIN + separator.encode())
    if others.strip(b" ") or b"\r" in line.removesuffix(b"\r\n"):
        return None
    number, first = next(_rows(source, separator), (0, []))
    if number != 1:
        return None
    names = [str(place) for place in range(len(first))]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body),
            arrow_csv.ReadOptions(column_names=names, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, quote_char=False, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = {place: pd.array(column, _TEXT) for place, column in enumerate(table.columns)}
    below = pd.DataFrame(columns, index=np.arange(2, len(table) + 2))
    for place in columns if b'"' in body else ():
        if below[place].str.contains('"', regex=False).any():
            if not below[place].str.fullmatch('(?:"[^"]*"|[^"]*)').all():
                return None
            below[place] = below[place].str.strip('"')
    if others:
        below = _stripped(below)
    if (below[0] == "").any():
        below = below[(below != "").any(axis="columns")]
    return pd.concat([_stripped(_frame(first, [1])), below])


def _batches(source: TableFile, separator: str) -> Iterator[pd.DataFrame]:
    """The rows, some at a time, with their numbers as the index."""
    numbers: list[int] = []
    cells: list[str] = []
    for number, row in _rows(source, separator):
        numbers.append(number)
        cells += row
        if len(cells) >= _BATCH_CELLS and len(numbers) >= 1000:
            yield _frame(cells, numbers)
            numbers, cells = [], []
    if numbers:
        yield _frame(cells, numbers)


def _frame(cells: list[str], row_numbers: list[int]) -> pd.DataFrame:
    """`cells` are those of one row after another."""
    width = len(cells) // len(row_numbers)
    columns = {place: pd.array(pa.array(cells[place::width], pa.large_string()), _TEXT) for place in range(width)}
    return pd.DataFrame(columns, index=np.array(row_numbers))


def _rows(source: TableFile, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its number. All have as many cells as the first.

    The readers of pandas and pyarrow are faster, but fill up a short row, or let an open quote swallow later rows.
    """
    reader = csv.reader(_lines(source), delimiter=separator, skipinitialspace=True, strict=True)
    number = source.settings.skip or 0
    first = 0
    width = 0
    try:
        for row in reader:
            number += 1
            if not any(map(str.strip, row)):
                continue
            first = first or number
            width = width or len(row)
            if len(row) != width:
                problem = f"row {number} has {'more' if len(row) > width else 'fewer'} cells than row {first}"
                raise source.fault(problem, f"Mend the row; or set {SKIP_OR_SEPARATOR}")
            yield number, row
    except csv.Error:
        raise source.fault(
            f"row {number + 1} cannot be split into cells, as when a quote is not closed or text follows a closing one",
            f"Mend it; or set {SKIP_OR_SEPARATOR}",
        ) from None


def _under_header(rows: pd.DataFrame, source: TableFile) -> pd.DataFrame:
    """The rows below the first, which names the columns. A column with no name and no values is left out."""
    row = rows.index[0]
    names = [str(name) for name in rows.iloc[0]]
    body = rows.iloc[1:]
    if source.settings.header is None and any(
        _is_value(name, body.iloc[:, position], source.settings) for position, name in enumerate(names)
    ):
        raise source.fault(
            f"row {row} should name the columns, but it holds a number, or a value that a later row repeats",
            "If the file has no header, set `header` to a list of the names; if this row is one, set `header: true`; "
            "if it is a title, set `skip` to the number of lines above the header. These go",
        )
    if source.settings.separator is None and any(re.search("[;\t]", name) for name in names):
        raise source.fault(f"row {row} holds more than one kind of separator", "Set `separator`")
    is_used = [bool(name) or bool((body.iloc[:, position] != "").any()) for position, name in enumerate(names)]
    names[0] = names[0] or ROW_LABELS
    for position, name in enumerate(names):
        if is_used[position] and not name:
            raise source.fault(
                f"column {position + 1} has no name in row {row}",
                "Name it; or if that row is a title, set `skip` to the number of lines above the header",
            )
    _check_distinct(names, source)
    return body.set_axis(names, axis="columns").loc[:, is_used]


def _is_value(name: str, column: "pd.Series[str]", settings: TableSettings) -> bool:
    """Whether a cell of the first row looks like data. Taking that for a header would lose a row, and show it."""
    words = ("#n/a", *map(name_key, settings.missing or ()))  # not "na", which is also sodium
    return bool(name) and bool(_NO_NAME.fullmatch(name) or name_key(name) in words or (column == name).any())


def _ends_in_totals(table: pd.DataFrame) -> bool:
    """Whether the last row begins with a word such as "Total", which no other row has in that column."""
    for _, column in table.items() if len(table) > 1 else ():
        if word := column.iloc[-1]:
            return name_key(word).rstrip(":") in _TOTALS and (column == word).sum() == 1
    return False


def _check_distinct(names: list[str], source: TableFile) -> None:
    positions: dict[str, int] = {}
    for position, name in enumerate(names, start=1):
        if name and (first := positions.setdefault(name_key(name), position)) != position:
            raise source.fault(f"columns {first} and {position} have the same name. Rename one")
