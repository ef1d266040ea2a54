"""A file becomes cells under a checked header.

The errors leave the site, so they quote no cell and no message of a library. They give a column's name only once the
header is known to be one.
"""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..errors import Error, shareable
from .settings import TableSettings

PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_CSV_BYTES = 2**28
USUAL_MISSING = ("na", "n/a", "#n/a", "nan", "null")
SKIP_OR_SEPARATOR = "`skip` to the number of lines above the header, or `separator`,"
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")
_NO_NAME = re.compile(r"[\W_]*\d[\W\d_]*(e[-+]?\d+)?", re.IGNORECASE)  # a number or a date


@dataclass(frozen=True)
class Source:
    """A table's file, its settings, and the wording of what is wrong with it."""

    path: Path
    settings: TableSettings
    settings_place: str
    """Where this user gives settings, as the end of a sentence."""

    def fault(self, problem: str, remedy: str = "") -> Error:
        """`remedy` names a setting. The file's name stays at the site, since it may be a patient's."""
        text = f"{problem}." + (f" {remedy} {self.settings_place}." if remedy else "")
        return shareable(Error(f"{self.path.name}: {text}"), f"a table: {text}")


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
        return column.astype("string").fillna("").str.strip()


def name_key(name: object) -> str:
    """What two spellings of one column or level have in common."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def read_cells(source: Source) -> Cells:
    try:
        if not source.path.is_file():  # opening a pipe would block
            raise source.fault("this is not a file" if source.path.exists() else "this site has no such file")
        return _parquet(source) if source.path.suffix.lower() in PARQUET_SUFFIXES else _csv(source)
    except OSError as error:
        raise source.fault(f"cannot read it: {error.strerror}") from None


def _parquet(source: Source) -> Cells:
    with source.path.open("rb") as file:  # given a name, pandas would follow a URL
        try:
            frame = pd.read_parquet(file, engine="pyarrow")
            frame = frame.reset_index(drop=not any(frame.index.names))
        except (OSError, ValueError, TypeError, NotImplementedError):
            raise source.fault("this is not a Parquet file, or it is damaged or repeats a column's name") from None
    names = [str(name).strip() for name in frame.columns]
    _check_distinct(names, source)
    return Cells(frame.set_axis(names, axis="columns").set_axis(range(1, len(frame) + 1)), ".", is_typed=True)


def _csv(source: Source) -> Cells:
    settings = source.settings
    *skipped, text = _text(source).split("\n", settings.skip or 0)
    empty_lines = re.match(r"([ \t]*\n)*", text)
    assert empty_lines is not None
    first_row = len(skipped) + empty_lines[0].count("\n") + 1
    text = text[empty_lines.end() :]
    if len(skipped) < (settings.skip or 0) or not text.strip():
        raise source.fault("it is empty" + " below the lines that `skip` leaves out" * bool(settings.skip))
    separator = settings.separator or _separator(text.partition("\n")[0])
    rows = _rows(text, separator, first_row, source)
    if settings.separator is None and len(rows.columns) == 1 and rows[0].str.contains("[;\t|]").any():
        raise source.fault(f"row {first_row} has one cell, and later rows have more", f"Set {SKIP_OR_SEPARATOR}")
    if isinstance(settings.header, tuple):
        if len(settings.header) != len(rows.columns):
            problem = f"it has {len(rows.columns)} columns, and `header` names {len(settings.header)}"
            raise source.fault(problem, "Correct `header`, or set `separator`,")
        _check_distinct(list(settings.header), source)
        table = rows.set_axis(list(settings.header), axis="columns")
    else:
        table = _under_header(rows, source)
    if _ends_in_totals(table):
        raise source.fault(f"row {table.index[-1]} looks like a row of totals. Remove it, or move it up if it is none")
    # Spreadsheets write semicolons where the comma is the decimal mark.
    return Cells(table, settings.decimal or (None if separator == ";" else "."))


def _separator(first_line: str) -> str:
    """pandas would ask the same sniffer, but lets it choose any character, such as a letter of the header."""
    try:
        return csv.Sniffer().sniff(first_line[:4096], ",;\t|").delimiter
    except csv.Error:  # there is one column
        return ","


def _text(source: Source) -> str:
    """With \\n for every kind of line end."""
    if source.path.stat().st_size > MAX_CSV_BYTES:
        raise source.fault(f"it is larger than {MAX_CSV_BYTES >> 20} MiB. Save it as Parquet")
    encoding = source.settings.encoding or "utf-8"
    not_text = source.fault(
        f"this is not {encoding} text. A workbook or an archive has to be saved as CSV",
        "For other text, set `encoding`, such as to cp1252 or utf-16,",
    )
    try:
        text = source.path.read_text(encoding)
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))  # macOS may store an accent apart from its letter


def _rows(text: str, separator: str, first_row: int, source: Source) -> pd.DataFrame:
    """All rows that are not empty. Each has as many cells as the first."""

    def ragged(row: object, fewer_or_more: str) -> Error:
        return source.fault(
            f"row {row} has {fewer_or_more} cells than row {first_row}", f"Mend the row; or set {SKIP_OR_SEPARATOR}"
        )

    try:
        # Only the Python engine tells a cell that a short row lacks from an empty one.
        rows = pd.read_csv(
            io.StringIO(text),
            engine="python",
            sep=separator,
            header=None,
            dtype="string",
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (ValueError, csv.Error) as error:
        if long_row := re.match(r"Expected \d+ fields in line (\d+)", str(error)):
            raise ragged(first_row + int(long_row[1]) - 1, "more") from None
        raise source.fault(
            "it cannot be split into cells, as when a quote is not closed or text follows a closing quote",
            f"Mend it; or set {SKIP_OR_SEPARATOR}",
        ) from None
    rows.index += first_row
    is_short = rows.isna().any(axis="columns")
    rows = _stripped(rows.fillna(""))
    is_filled = (rows != "").any(axis="columns")
    if (is_short & is_filled).any():
        raise ragged((is_short & is_filled).idxmax(), "fewer")
    if not is_filled.any():
        raise source.fault("it is empty")
    return rows[is_filled]


def _under_header(rows: pd.DataFrame, source: Source) -> pd.DataFrame:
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
    names[0] = names[0] or "column 1"  # pandas and R give their column of row labels no name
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


def _check_distinct(names: list[str], source: Source) -> None:
    positions: dict[str, int] = {}
    for position, name in enumerate(names, start=1):
        if name and (first := positions.setdefault(name_key(name), position)) != position:
            raise source.fault(f"columns {first} and {position} have the same name. Rename one")


def _stripped(text: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({name: text[name].str.strip() for name in text.columns}, index=text.index)
