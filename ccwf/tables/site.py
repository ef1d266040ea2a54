"""What `ctx.table` knows of its site and job: which file to read, with which settings, or whether to invent rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from ..errors import Error
from .settings import TableSettings

Kind: TypeAlias = type[float] | type[str] | Sequence[object] | None
"""What a column must hold: numbers, text, one of these levels, or with None whichever the file has."""
Columns: TypeAlias = Iterable[str] | Mapping[str, Kind]

INVENTED = "this simulation was given no data, so its rows are invented and its model says nothing about real ones"


@dataclass(frozen=True, kw_only=True)
class SiteTables:
    """Where a site's tables are, and how to read them.

    The defaults are those of a simulation, and so of a `Context` that a test builds.
    """

    default: str | None = None
    """The job's `table`."""
    settings: TableSettings = field(default_factory=TableSettings)
    deployed: bool = False

    def locate(self, path: str | os.PathLike[str] | None, site: str, data: Path | None) -> Path | None:
        """The file, or None if it is under a data path that this site does not have."""
        if isinstance(path, os.PathLike):
            return Path(path)
        if path is None:
            path = self.default
            if path is not None and leaves_data(path):
                raise Error("the job's table must be under each site's data path, as in \"{data}/patients.csv\"")
        if not isinstance(path, str):
            raise Error('ctx.table needs a path, or a line in job.yaml such as table: "{data}/patients.csv"')
        if "{data}" in path and data is None:
            return None
        return Path(path.replace("{site}", site).replace("{data}", str(data)))

    def no_data(self, what: str) -> Error:
        """Make the error for a site that has no data path. `what` says what needed one."""
        remedy = "Give the simulation data: --data in a command, data= in Python"
        if self.deployed:
            remedy = "Its owner has to set `data` in its settings.yaml"
        return Error(f"{what}, but this site has no data path. {remedy}.")


def leaves_data(table: str) -> bool:
    """Whether a path that begins with `{data}` ends outside it, as `{data}/../a.csv` and `{data}-old/a.csv` do."""
    first, *below = table.split("/")
    return first.startswith("{data}") and (first != "{data}" or ".." in below)
