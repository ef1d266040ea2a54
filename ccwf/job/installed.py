"""The entry points of installed packages.

importlib.metadata would add a quarter to the time of `ccwf check`, so the files are read here. Packages must be
installed in directories: those in a zip archive on `sys.path` are not seen.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple


class EntryPoint(NamedTuple):
    target: str
    """module:attribute."""

    def load(self) -> Any:
        return resolve_name(self.target)


def installed(group: str) -> dict[str, EntryPoint]:
    """Of two with one name, that which comes first on `sys.path` counts."""
    found: dict[str, EntryPoint] = {}
    for text in _declarations():
        section = ""
        for line in map(str.strip, text.splitlines()) if group in text else ():
            if line.startswith("["):
                section = line.strip("[]")
            elif section == group and (entry := re.match(r"([^#;=][^=]*?)\s*=\s*([\w.]+)\s*(:?)\s*([\w.]*)", line)):
                found.setdefault(entry[1], EntryPoint("".join(entry.group(2, 3, 4))))
    return found


def _declarations() -> Iterator[str]:
    for directory in sys.path:
        names = []
        with suppress(OSError):
            names = sorted(os.listdir(directory or "."))  # noqa: PTH208 (a Path for each would double the time)
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                with suppress(OSError):
                    yield Path(directory, name, "entry_points.txt").read_text("utf-8", "replace")
