"""The log on a command's stderr: nothing by default, debug entries with `-v`, and a daemon's log as text or JSON."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from ..console.streams import write_line
from ..console.text import printable
from ..errors import ConfigError, Error
from ..file_names import refusing_unspellable_names
from ..logs import log
from ..logs.rendering import Render, renderer
from ..logs.routing import Field, Sink, route_logs
from .exit_codes import exit_code

_ALL_OF_CCWF = "ccwf"  # the logger above the engine's own entries, and those that are echoed from the jobs' logs
_route = ExitStack()  # the one route to stderr, which a later one replaces


def show_debug_logs() -> None:
    """Act on `-v`."""
    render = cache(lambda: renderer(_brief_line))  # a command that logs nothing is spared importing structlog
    _route_to(_on_stderr(lambda *entry: render()(*entry)), logging.DEBUG)


def is_verbose() -> bool:
    return logging.getLogger(_ALL_OF_CCWF).level == logging.DEBUG


@contextmanager
def daemon_log(log_format: str, verbose: bool = False) -> Iterator[None]:
    """Write a line for each thing that happens in a daemon, as `text` or `json`.

    A reader of JSON can parse nothing else. So in that format, whatever Python or the command would print as plain
    text becomes an entry too: warnings, other libraries' logs, uncaught exceptions, and the error that ends the daemon.
    """
    sink = _on_stderr(renderer(_daemon_line if log_format == "text" else None))
    _route_to(sink, logging.DEBUG if verbose else logging.INFO)
    if log_format == "text":
        yield
        return
    route_logs(sink, logging.WARNING, logger_name="root")
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: log.error("a thread of the daemon failed", exc_info=failure.exc_value)
    sys.unraisablehook = lambda failure: log.error("an exception was ignored", exc_info=failure.exc_value)
    try:
        with refusing_unspellable_names():
            yield
    except Error as error:
        for fault in error.faults if isinstance(error, ConfigError) else [error]:
            log.error("%s", fault)
        sys.exit(exit_code(error))
    except Exception:
        log.exception("the daemon met an internal error, and stops")
        sys.exit(1)


def _route_to(sink: Sink, level: int) -> None:
    _route.close()
    _route.push(route_logs(sink, level, _ALL_OF_CCWF))


def _on_stderr(render: Render) -> Sink:
    def write(level: int, event: str, fields: dict[str, Field]) -> None:
        with suppress(OSError):  # a full disk or a lost terminal costs a line, and must not cost a daemon its work
            write_line(render(level, event, fields), sys.stderr)

    return write


def _daemon_line(entry: dict[str, Any]) -> str:
    """Such as `2030-01-31 12:00:00Z WARNING dropped a message site=north`."""
    time = entry.pop("timestamp")[:19].replace("T", " ")
    return f"{time}Z {entry.pop('level').upper()} {_event_and_fields(entry)}"


def _brief_line(entry: dict[str, Any]) -> str:
    """Such as `north: training workflow=swarm round=3`. These commands deal with one job, so its id is left out."""
    site = entry.pop("site", None)
    rest = _event_and_fields({key: entry[key] for key in entry if key not in ("timestamp", "level", "job")})
    return f"{printable(site)}: {rest}" if site else rest


def _event_and_fields(entry: dict[str, Any]) -> str:
    """The event, the fields and then any traceback, as text that cannot drive a terminal or pass for another line."""
    event = entry.pop("event")
    for key in ("site", "job"):
        if entry.get(key) in event.split() and "source" not in entry:  # the engine's sentence has just named it
            del entry[key]
    traceback = f"\n{entry.pop('exception')}" if "exception" in entry else ""
    fields = "".join(f" {key}={value}" for key, value in entry.items() if value is not None)
    return printable(f"{event}{fields}{traceback}")
