"""Running the console's lines: one, a script, or those typed at a prompt."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

import click

from ..errors import ConfigError, Error
from .commands import COMMANDS, Bye, look_up
from .console_session import ConsoleSession

INTERRUPTED = 130


def run_script(session: ConsoleSession, lines: Iterable[str]) -> int:
    """Stops at the first command that fails, and returns its exit code."""
    with suppress(Bye):
        for line in lines:
            if code := run_line(session, line):
                return code
    return 0


def run_line(session: ConsoleSession, line: str) -> int:
    if not line.strip() or line.lstrip().startswith("#"):
        return 0
    try:
        return _invoke(session, line)
    except Error as error:
        return _report(session, error)
    except (KeyboardInterrupt, click.Abort):
        return _failed(session, "Interrupted", ["Interrupted."], INTERRUPTED)


def _report(session: ConsoleSession, error: Error) -> int:
    if isinstance(error, ConfigError):
        return _failed(session, "ConfigError", list(error.faults), 2)
    return _failed(session, type(error).__name__, [str(error)], 1)


def failure(kind: str, message: str, code: int) -> dict[str, object]:
    return {"error": {"type": kind, "message": message}, "exit_code": code}


def _invoke(session: ConsoleSession, line: str) -> int:
    try:
        name, *words = shlex.split(line)
    except ValueError as error:
        raise ConfigError(f"cannot read the line: {str(error).lower()}.") from None
    command = look_up(name)
    if {"-h", "--help"} & set(words):
        command, words = COMMANDS["help"], [name]
    try:
        with command.make_context(command.name, words, obj=session) as context:
            return command.invoke(context) or 0
    except click.UsageError as error:
        usage = command.get_usage(click.Context(command, info_name=command.name, terminal_width=200))
        raise ConfigError(" ".join(error.format_message().split()), usage) from None


def _failed(session: ConsoleSession, kind: str, lines: list[str], code: int) -> int:
    session.answer(failure(kind, "\n".join(lines), code), "")
    for line in () if session.as_json else lines:
        session.note(line)
    return code
