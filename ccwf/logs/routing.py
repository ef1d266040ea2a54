"""Where a process's log entries go. Until `route_logs` is called, that is up to the program's `logging` settings."""

import logging
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TypeAlias

from .logger import ENGINE

MAX_TEXT = 100_000  # characters of an event or of a field; a longer one loses its start

Field: TypeAlias = str | int | float | bool | None
Sink: TypeAlias = Callable[[int, str, dict[str, Field]], None]
"""A destination of log entries. It is called with the level, the event and the fields, in the thread that logs."""

_lock = threading.Lock()


class _SinkHandler(logging.Handler):
    """A handler that turns each record into plain values, which fit a pipe and JSON, and gives them to a sink."""

    def __init__(self, sink: Sink, original: tuple[int, bool]) -> None:
        super().__init__()
        self._sink = sink
        self.original = original
        """The logger's level and `propagate` from before its first route."""

    def emit(self, record: logging.LogRecord) -> None:
        fields: Mapping[str, object] = getattr(record, "fields", {"logger": record.name})  # or else a library's record
        if record.exc_info and record.exc_info[1] is not None:
            fields = {**fields, "exception": "".join(traceback.format_exception(record.exc_info[1])).rstrip("\n")}
        event = _text(getattr(record, "event", None) or record.getMessage())  # only `JobLog`'s echoes have `event`
        self._sink(record.levelno, event, {key: _field(value) for key, value in fields.items()})


def route_logs(sink: Sink, level: int = logging.DEBUG, logger_name: str = ENGINE) -> ExitStack:
    """Send the entries of `level` and above to `sink`, and no longer to the handlers of the loggers higher up.

    The route lasts until the result is closed, or left as a context manager. Routes may overlap, as those of
    simulations in several threads do: the last one to end puts the logger's settings back.
    """
    logger = logging.getLogger(logger_name)

    def other_route() -> _SinkHandler | None:
        return next((handler for handler in logger.handlers if isinstance(handler, _SinkHandler)), None)

    def end() -> None:
        with _lock:
            logger.removeHandler(handler)
            if other_route() is None:
                original_level, logger.propagate = handler.original
                logger.setLevel(original_level)

    with _lock:
        other = other_route()
        handler = _SinkHandler(sink, other.original if other else (logger.level, logger.propagate))
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
    route = ExitStack()
    route.callback(end)
    return route


def _field(value: object) -> Field:
    return value if value is None or type(value) in (int, float, bool) else _text(value)  # type: ignore[return-value]


def _text(value: object) -> str:
    """`value` as bounded text without lone surrogates, which MessagePack refuses."""
    return str(value)[-MAX_TEXT:].encode(errors="replace").decode()
