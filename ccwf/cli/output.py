"""What the commands print, and the option `-v` that they share."""

import sys
from typing import TextIO

import click

from ..console.streams import discard, write_line
from ..console.text import printable
from ..errors import Error

_VERBOSE = "ccwf.verbose"  # a key in click's `meta`, which a command shares with its group


def say(text: str, stream: TextIO | None = None) -> None:
    """Print any text, with whatever could drive a terminal escaped."""
    show(printable(text), stream)


def show(text: str, stream: TextIO | None = None) -> None:
    """Print text that is already safe for a terminal."""
    stream = stream or sys.stdout
    try:
        write_line(text, stream)
    except OSError as error:
        discard(stream)
        raise Error(f"cannot write the output: {error.strerror}.") from None


def _show_debug_logs(ctx: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from .logs import show_debug_logs

        ctx.meta[_VERBOSE] = True
        show_debug_logs()


def verbose_given() -> bool:
    """Whether `-v` stands before or after the command's name. Asking this imports nothing of the logs."""
    return _VERBOSE in click.get_current_context().meta


verbose = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_show_debug_logs, help="Show debug logs."
)
