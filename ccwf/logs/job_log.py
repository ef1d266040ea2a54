"""A participant's log of one job: the file log.jsonl, with a JSON object per line."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from .rendering import renderer

LOG_FILE = "log.jsonl"
_echo = logging.getLogger("ccwf.jobs")  # `-v` shows the entries of all jobs' logs as they come
_json_renderer = cache(renderer)


class JobLog:
    """An open log.jsonl. Every line starts with the `site` and the `job` whose log it is."""

    def __init__(self, file: BinaryIO, site: str, job: str) -> None:
        self._file = file
        self._owner = {"site": site, "job": job}

    def write(self, level: int, event: str, fields: Mapping[str, object] | None = None, /, **more: object) -> None:
        """Add an entry, whose fields come as a mapping or as keywords. Debug entries are only echoed."""
        fields = {key: value for key, value in {**(fields or {}), **more}.items() if key not in self._owner}
        entry = {**self._owner, **fields}
        if _echo.isEnabledFor(logging.DEBUG):
            pairs = "".join(f" {key}={value}" for key, value in fields.items())
            _echo.debug("%s: %s%s", entry["site"], event, pairs, extra={"event": event, "fields": entry})
        if level >= logging.INFO:
            with suppress(OSError, ValueError):  # a full disk must not stop the daemon
                self._append(f"{_json_renderer()(level, event, entry)}\n".encode())

    def _append(self, line: bytes) -> None:
        """Write all of the line or none of it. The part that fits on a full disk would spoil the next line too."""
        written = self._file.write(line)
        if written < len(line):
            self._file.truncate(self._file.tell() - written)


@contextmanager
def open_log(directory: Path, site: str, job: str) -> Iterator[JobLog]:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / LOG_FILE).open("ab", buffering=0) as file:
        yield JobLog(file, site, job)


def read_log(directory: Path, limit: int) -> str:
    """The whole lines within the last `limit` bytes."""
    try:
        with (directory / LOG_FILE).open("rb") as file:
            start = file.seek(max(file.seek(0, 2) - limit, 0))
            data = file.read(limit)
    except FileNotFoundError:
        return ""
    return (data.partition(b"\n")[2] if start else data).decode(errors="replace")
