"""The logger that all of the engine writes to, and the fields that its entries carry."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod
from types import MappingProxyType

ENGINE = "ccwf.engine"

_context: ContextVar[Mapping[str, object]] = ContextVar("ccwf_log_fields", default=MappingProxyType({}))


class EngineLogger:
    """A logger with structlog's calls: `log.info("%s is connected", name, site=name)`.

    The event is a sentence for people, and the keywords are fields for programs. `exc_info` takes an exception, whose
    traceback becomes the field `exception`.

    It is not structlog's own class because job processes and `ccwf check` log too, and importing structlog would add
    a tenth of a second to their start. It hands each entry to `logging`, with the fields as the record's `fields`.
    """

    def __init__(self) -> None:
        self._logger = logging.getLogger(ENGINE)

    def log(
        self, level: int, event: str, /, *args: object, exc_info: BaseException | bool | None = None, **fields: object
    ) -> None:

        extra = {"fields": {**_context.get(), **fields}}
        self._logger.log(level, event, *args, exc_info=exc_info, extra=extra, stacklevel=2)

    debug = partialmethod(log, logging.DEBUG)
    info = partialmethod(log, logging.INFO)
    warning = partialmethod(log, logging.WARNING)
    error = partialmethod(log, logging.ERROR)
    exception = partialmethod(log, logging.ERROR, exc_info=True)


log = EngineLogger()


@contextmanager
def log_fields(**fields: object) -> Iterator[None]:
    """Add `fields` to all that is logged within the block, and by the asyncio tasks that are started there."""
    token = _context.set({**_context.get(), **fields})
    try:
        yield
    finally:
        _context.reset(token)
