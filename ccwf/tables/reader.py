"""What `ctx.table` does once it knows the file."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from ..errors import Error
from .cells import ROW_LABELS, SKIP_OR_SEPARATOR, TableFile, name_key, read_cells
from .columns import Column
from .settings import TableSettings, settings_beside
from .shapes import ColumnShape
from .site import Columns, Kind, SiteTables

Kinds = tuple[tuple[str, Any], ...]
"""Each name with its `Kind`, in a form that the cache can hash."""
Table = tuple[pd.DataFrame, tuple[ColumnShape, ...]]
"""The rows, and how the file has each column whose type the job left open."""


def read_table(
    path: Path,
    columns: Columns | None,
    complete: bool,
    of_job: Mapping[str, object],
    site: SiteTables,
    cell_by_cell: bool = False,
) -> Table:
    """With `cell_by_cell`, a cell that is not of its column's kind is missing, and no error."""
    kinds = None if columns is None else _kinds(columns)
    with _reading(path, of_job, site) as (source, digest):
        frame, shapes = _read(source, kinds, complete, cell_by_cell, (digest, repr(kinds)))
    return frame.copy(), shapes


def read_for_study(
    path: Path, columns: Columns | None, complete: bool, of_job: Mapping[str, object], site: SiteTables
) -> pd.DataFrame:
    """`ctx.table(study=True)`. Nothing is cached, since a study keeps what it makes of the table.

    The row of a faulty cell stays at the site. A study may run unasked and its arguments choose the tests, so job after
    job could otherwise find each row's values.
    """
    kinds: dict[Any, Kind] = {...: None} if columns is None else dict(_kinds(columns))
    with _reading(path, of_job, site) as (source, digest):
        cells = read_cells(source)
        if _digest(path) != digest:
            raise source.fault("it changed while it was read")
    names = {name_key(name): name for name in cells.frame.columns}
    named = {name_key(name) for name in kinds if name is not ...}
    if ... in kinds:
        kinds |= dict.fromkeys((key for key in names if key not in (*named, ROW_LABELS)), kinds.pop(...))
    table = {}
    places = {}
    headers = {}
    for name, kind in kinds.items():
        in_file = headers[name] = _name_in_file(name, names, source)
        column = Column(in_file, cells, source, named_by_job=name_key(name) in named, shares_rows=False)
        table[name] = column.read_for_study(kind)
        places[name] = list(names.values()).index(in_file) + 1
        if complete:
            column.require_complete(table[name])
    frame = pd.DataFrame(table, index=cells.frame.index)
    digest = hashlib.sha256(repr((digest, source.settings)).encode()).hexdigest()
    frame.attrs = {"digest": digest, "places": places, "headers": headers}
    return frame


@contextmanager
def _reading(path: Path, of_job: Mapping[str, object], site: SiteTables) -> Iterator[tuple[TableFile, str]]:
    """Yield the file with its settings, and its digest. The system's errors in the block are put in words."""
    settings = site.settings.overlaid(_settings(of_job)).overlaid(settings_beside(path))
    source = TableFile(path, settings, site.deployed)
    try:
        if not path.is_file():  # opening a pipe would block
            raise source.fault("this is not a file" if path.exists() else "this site has no such file")
        yield source, _digest(path)
    except OSError as error:
        raise source.fault(f"cannot read it: {error.strerror}") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _name_in_file(name: str, names: Mapping[str, str], source: TableFile) -> str:
    if name_key(name) not in names:
        raise source.fault(f"it has no column {name!r}", f"Rename the column; or set {SKIP_OR_SEPARATOR}")
    return names[name_key(name)]


@functools.lru_cache(4)
def _read(source: TableFile, kinds: Kinds | None, complete: bool, cell_by_cell: bool, version: object) -> Table:
    """A job may ask in every task. `version` only tells the cache of a changed file, and the level 1 from True."""
    cells = read_cells(source)
    names = {name_key(name): name for name in cells.frame.columns}
    wanted = kinds or [(name, None) for name in names.values() if name != ROW_LABELS]
    table = {}
    shapes = []
    for place, (name, kind) in enumerate(wanted, start=1):
        column = Column(_name_in_file(name, names, source), cells, source, named_by_job=kinds is not None)
        table[name] = column.read_cell_by_cell(kind) if cell_by_cell else column.read(kind)
        if complete:
            column.require_complete(table[name])
        if kind is None:
            holds, case = column.holds(table[name])
            spelling = name if kinds is None else None
            shapes.append(ColumnShape(name_key(name), place, spelling, holds, case, int(table[name].count())))
    return pd.DataFrame(table).reset_index(drop=True), tuple(shapes)


def _settings(given: Mapping[str, object]) -> TableSettings:
    try:
        return msgspec.convert(given, TableSettings)
    except msgspec.ValidationError as error:
        raise Error(f"the settings of ctx.table are wrong: {error}.") from None


def _kinds(columns: Columns) -> Kinds:
    usage = "ctx.table takes as columns a list of names, or a dict from names to float, str or a list of levels"
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise Error(usage)
    kinds: dict[str, Kind] = dict(columns) if isinstance(columns, Mapping) else dict.fromkeys(columns)
    for kind in kinds.values():
        is_levels = isinstance(kind, Sequence) and not isinstance(kind, str)
        if not is_levels and not any(kind is known for known in (None, float, str)):
            raise Error(usage)
    if not kinds:
        raise Error(usage)
    return tuple((name, tuple(kind) if isinstance(kind, Sequence) else kind) for name, kind in kinds.items())
