"""A participant's log of one job: a JSON object per line."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

LOG_FILE = "log.jsonl"
_console = logging.getLogger("ccwf.jobs")  # shown by `-v`


class JobLog:
    def __init__(self, logger: Any, site: str) -> None:
        self._logger, self._site = logger, site

    def write(self, level: int, event: str, **fields: object) -> None:
        _console.debug("%s: %s%s", self._site, event, "".join(f" {key}={value}" for key, value in fields.items()))
        with suppress(OSError, ValueError):  # a full disk must not stop the daemon
            self._logger.log(min(max(level // 10 * 10, logging.DEBUG), logging.CRITICAL), event, **fields)


@contextmanager
def open_log(directory: Path, site: str, job: str) -> Iterator[JobLog]:
    import structlog

    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ]
    directory.mkdir(parents=True, exist_ok=True)
    file = (directory / LOG_FILE).open("a", encoding="utf-8")
    try:
        kind: Any = structlog.make_filtering_bound_logger(logging.INFO)
        yield JobLog(kind(structlog.WriteLogger(file), processors, {"site": site, "job": job}), site)
    finally:
        with suppress(OSError):
            file.close()


def read_log(directory: Path, limit: int) -> str:
    """The whole lines within the last `limit` bytes."""
    try:
        with (directory / LOG_FILE).open("rb") as file:
            start = file.seek(max(file.seek(0, 2) - limit, 0))
            data = file.read(limit)
    except FileNotFoundError:
        return ""
    return (data.partition(b"\n")[2] if start else data).decode(errors="replace")
