"""Running a console's lines, whether they are typed or come from a script."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

import click

from ..errors import ConfigError, Error
from .commands import Bye, Commands, Session, look_up


def run_script(commands: Commands, session: Session, lines: Iterable[str]) -> int:
    """Run the lines up to the first that fails, and return the exit code of that line, or else 0."""
    with suppress(Bye):
        for line in lines:
            if exit_code := run_line(commands, session, line):
                return exit_code
    return 0


def run_line(commands: Commands, session: Session, line: str) -> int:
    """Run one line, tell of its failure if it fails, and return its exit code. Raises Bye if the line is `bye`."""
    if not line.strip() or line.lstrip().startswith("#"):
        return 0
    try:
        return _invoke(commands, session, line)
    except Error as error:
        return session.output.failed(error)
    except (KeyboardInterrupt, click.Abort):
        return session.output.interrupted()


def _invoke(commands: Commands, session: Session, line: str) -> int:
    try:
        name, *words = shlex.split(line)
    except ValueError as error:
        raise ConfigError(f"cannot read the line: {str(error).lower()}.") from None
    command = look_up(commands, name)
    if "-h" in words or "--help" in words:
        command = commands["help"]
        words = [name]
    try:
        with command.make_context(command.name, words, obj=session) as context:
            return command.invoke(context) or 0
    except click.UsageError as error:
        usage = command.get_usage(click.Context(command, info_name=command.name, terminal_width=200))
        raise ConfigError(" ".join(error.format_message().split()), usage) from None
