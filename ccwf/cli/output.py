"""What the commands print."""

import logging
import os
import sys
from typing import TextIO

import click

from ..report.text import encodable, printable

_log = logging.getLogger("ccwf")


def say(text: str, stream: TextIO | None = None) -> None:
    show(printable(text), stream)


def show(text: str, stream: TextIO | None = None) -> None:
    """Print text that is already safe for a terminal. A reader that has left, such as `head`, is no error."""
    stream = stream or sys.stdout
    try:
        print(encodable(text, stream), file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def is_verbose() -> bool:
    return _log.level == logging.DEBUG


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), sys.stderr)


_console = _Console()


def log_to_stderr() -> None:
    """For a daemon: a line for each thing that happens, with the time."""
    _console.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.setLevel(_log.level or logging.INFO)
    _log.addHandler(_console)


def _show_debug_logs(ctx: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        _log.setLevel(logging.DEBUG)
        _log.addHandler(_console)


verbose = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_show_debug_logs, help="Show debug logs."
)
