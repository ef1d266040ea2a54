"""Keeping a private job's code from the site's data, except in the function of a `private_sum`.

It catches the mistake of opening the data by a path of one's own: at import, for the first model, or in a workflow.
It is no barrier, since it sees only what goes through Python's own `open`, `listdir` and `scandir`.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import Error

_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})


class DataGuard:
    """Refuses what is under the data path, in all threads of this process, once it is installed."""

    def __init__(self) -> None:
        self._data = ""
        self._is_lifted = False

    def install(self, data: Path | None, job_directory: Path) -> None:
        """It lasts as long as the process. A data path that also holds the job or a library cannot be guarded."""
        if data is None:
            return
        data = data.resolve()
        if not any(Path(needed).resolve().is_relative_to(data) for needed in (str(job_directory), __file__, *sys.path)):
            self._data = f"{data}/"
            sys.addaudithook(self._check)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._is_lifted = True
        try:
            yield
        finally:
            self._is_lifted = False

    def _check(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_lifted or event not in _EVENTS or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        if f"{os.path.realpath(os.fsdecode(arguments[0]))}/".startswith(self._data):
            raise Error("in a private job, only the function of a private_sum may open the site's data")
