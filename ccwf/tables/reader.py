"""What `ctx.table` does once it knows the file."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import pandas as pd

from ..errors import Error
from .cells import SKIP_OR_SEPARATOR, Source, name_key, read_cells
from .columns import Column
from .settings import TableSettings, settings_for
from .site import Columns, Kind, SiteTables


def read_table(
    path: Path, columns: Columns | None, complete: bool, of_job: Mapping[str, object], site: SiteTables
) -> pd.DataFrame:
    kinds = None if columns is None else _kinds(columns)
    source = Source(path, settings_for(path, site.settings.overlaid(_settings(of_job))), site.settings_place)
    cells = read_cells(source)
    names = {name_key(name): name for name in cells.frame.columns}
    table = {}
    for wanted, kind in (kinds or dict.fromkeys(names.values())).items():
        if name_key(wanted) not in names:
            raise source.fault(f"it has no column {wanted!r}", f"Rename the column; or set {SKIP_OR_SEPARATOR}")
        column = Column(names[name_key(wanted)], cells, source)
        table[wanted] = column.read(kind)
        if complete:
            column.require_complete(table[wanted])
    return pd.DataFrame(table).reset_index(drop=True)


def _settings(given: Mapping[str, object]) -> TableSettings:
    try:
        return msgspec.convert(given, TableSettings)
    except msgspec.ValidationError as error:
        raise Error(f"the settings of ctx.table are wrong: {error}.") from None


def _kinds(columns: Columns) -> dict[str, Kind]:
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
    return kinds
