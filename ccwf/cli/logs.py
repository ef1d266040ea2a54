"""The engine's logs on the terminal."""

import logging
import sys
import time
from contextlib import suppress

from ..console.text import printable
from ..report.text import write_line

_log = logging.getLogger("ccwf")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk or a lost terminal costs a line, and must not cost a daemon its work
            write_line(printable(self.format(record)), sys.stderr)


_console = _Console()


def show_debug_logs() -> None:
    _log.setLevel(logging.DEBUG)
    _log.addHandler(_console)


def is_verbose() -> bool:
    return _log.level == logging.DEBUG


def log_to_stderr() -> None:
    """For a daemon: a line for each thing that happens, with the time in UTC."""
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%SZ")
    formatter.converter = time.gmtime
    _console.setFormatter(formatter)
    _log.setLevel(_log.level or logging.INFO)
    _log.addHandler(_console)
