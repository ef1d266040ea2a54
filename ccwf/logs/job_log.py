"""A participant's log of one job: a JSON object per line."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

LOG_FILE = "log.jsonl"
_LEVELS = ("info", "warning", "error", "critical")
_console = logging.getLogger("ccwf.jobs")  # shown by `-v`


class JobLog:
    def __init__(self, file: BinaryIO, site: str, job: str) -> None:
        self._file, self._site, self._job = file, site, job

    def write(self, level: int, event: str, **fields: object) -> None:
        if _console.isEnabledFor(logging.DEBUG):
            _console.debug("%s: %s%s", self._site, event, "".join(f" {key}={value}" for key, value in fields.items()))
        if level < logging.INFO:
            return
        name = _LEVELS[min(level, logging.CRITICAL) // 10 - 2]
        now = f"{datetime.now(UTC).replace(tzinfo=None).isoformat(timespec='microseconds')}Z"
        line = {"site": self._site, "job": self._job, **fields, "event": event, "level": name, "timestamp": now}
        with suppress(OSError, ValueError):  # a full disk must not stop the daemon
            self._file.write(f"{json.dumps(line)}\n".encode())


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
