"""`ccwf.client.table`, a script's `ctx.table`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..tables.site import Columns
from ..workflow.context import Context
from .api import init

if TYPE_CHECKING:
    from pandas import DataFrame


def table(
    path: str | os.PathLike[str] | None = None,
    *,
    columns: Columns | None = None,
    complete: bool = False,
    settings: Mapping[str, object] | None = None,
    invent: "Callable[[], DataFrame] | None" = None,
) -> "DataFrame":
    """Read a CSV or Parquet file of this site's, exactly as `ctx.table` does. Every rank may call it."""
    session = init()
    setting = session.setting
    ctx = Context(
        site=setting.site,
        data=None if setting.data is None else Path(os.fsdecode(setting.data)),
        _tables=setting.tables,
        _shares_logs=setting.shares_logs,
        _on_table=session.compare_table,
        _warn=session.warn,
    )
    return ctx.table(path, columns=columns, complete=complete, settings=settings, invent=invent)
