"""What `ccwf admin` and `ccwf owner` share: their options, and the choice between a prompt and a script."""

import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import click

from ..errors import ConfigError

if TYPE_CHECKING:
    from ..console.commands import Commands, Session
    from ..console.output import Output

lines_option = click.option(
    "-c", "lines", metavar="COMMAND", multiple=True, help="Run this command and exit. May be repeated."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Answer each command with a line of JSON.")


@contextmanager
def faults_answered(output: "Output") -> Iterator[None]:
    """With `--json`, give a fault of the kit as an answer too, so that a program always has JSON to read."""
    try:
        yield
    except ConfigError as error:
        if not output.as_json:
            raise
        sys.exit(output.failed(error))


def wants_prompt(lines: Sequence[str]) -> bool:
    return not lines and sys.stdin is not None and sys.stdin.isatty()


def run_lines_and_exit(commands: "Commands", session: "Session", lines: Sequence[str]) -> NoReturn:
    """Run the lines that were given with `-c`, or else those of stdin."""
    from ..console.loop import run_script

    interrupt_on_termination()
    if isinstance(sys.stdin, io.TextIOWrapper) and not lines:
        sys.stdin.reconfigure(errors="surrogateescape")  # as for arguments: a path may be in any encoding
    sys.exit(run_script(commands, session, lines or sys.stdin or ()))


def interrupt_on_termination() -> None:
    """Treat SIGTERM as Ctrl-C, so that a live display gives the cursor back before the command ends."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
