"""A study's tables as CSV files, in which numbers stay numbers and names stay text when a spreadsheet opens them."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...disk import move_aside, replacing
from ...errors import Error, escaped
from ...file_names import as_file_name
from ..paths import TABLES
from .exhibits import Exhibits, Value

# Spreadsheets take these for a truth value or a date although they begin with a letter, as they do the gene MARCH1.
_TRUTH = "true|false|wahr|falsch|vrai|faux|vero|verdadero|verdadeiro|falso|waar|onwaar"
_MONTHS = "jan|ene|gen|f[eé][bv]|m[aä]r|mr[zt]|a[pvb]r|ma[yigj]|mei|ju[nli]|giu|lug"
_MONTHS += "|aug|aoû|ago|se[pt]|o[ckut]t|nov|d[eéi][cz]"
_LOOKS_LIKE_A_VALUE = re.compile(rf"(?:{_TRUTH})\s*$|(?:{_MONTHS})[^\W\d]*[\s.,/-]*\d", re.IGNORECASE)
# Where the decimal mark is a comma, a spreadsheet may split a line at each semicolon, even within quotes.
_FORMULA_AFTER_SEMICOLON = re.compile(r';(?=[\s"]*[=+\-@])')


def table_folder(directory: Path, workflow: str) -> Path:
    return directory / TABLES / as_file_name(workflow)


def write_tables(studies: Mapping[str, Exhibits], directory: Path) -> None:
    """Write each study's files. One that is there with other contents is renamed, since the user may have edited it."""
    for workflow, exhibits in studies.items():
        for name, rows in exhibits.files.items():
            path = table_folder(directory, workflow) / name
            contents = csv_bytes(rows)
            try:
                if path.exists():
                    if path.read_bytes() == contents:
                        continue
                    move_aside(path, "earlier")
                with replacing(path) as partial:
                    partial.write_bytes(contents)
            except OSError as error:
                raise Error(f"cannot write {path}: {error.strerror}") from None


def csv_bytes(rows: Iterable[Iterable[Value]]) -> bytes:
    """The rows in UTF-8, after the byte order mark without which Excel assumes another encoding."""
    return "".join(",".join(map(_cell, row)) + "\r\n" for row in rows).encode("utf-8-sig")


def _cell(value: Value) -> str:
    if isinstance(value, str):
        return '"{}"'.format(_as_text(value).replace('"', '""'))
    return "" if value is None or not math.isfinite(value) else repr(value)


def _as_text(name: str) -> str:
    """The name, after an apostrophe if a spreadsheet might take it for anything else. Quotes do not prevent that."""
    name = _FORMULA_AFTER_SEMICOLON.sub(";'", escaped(name))
    return name if name[:1].isalpha() and not _LOOKS_LIKE_A_VALUE.match(name) else f"'{name}"
