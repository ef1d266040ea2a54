"""What the commands print."""

import os
import sys
from typing import TextIO

import click

from ..report.text import encodable, printable


def say(text: str, stream: TextIO | None = None) -> None:
    show(printable(text), stream)


def show(text: str, stream: TextIO | None = None) -> None:
    """Print text that is already safe for a terminal. A reader that has left, such as `head`, is no error."""
    stream = stream or sys.stdout
    try:
        print(encodable(text, stream), file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _show_debug_logs(ctx: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from .logs import show_debug_logs

        show_debug_logs()


verbose = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_show_debug_logs, help="Show debug logs."
)
