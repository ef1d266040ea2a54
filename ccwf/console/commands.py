"""Defining a console's commands.

A command is a function with click's decorators. It takes the session and its arguments, gives one answer through
`session.output`, and returns an exit code if that is not 0. Tab completes an argument by its `shell_complete`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import click
from click.shell_completion import CompletionItem

from ..errors import ConfigError, suggest
from .output import Output
from .tables import table

Commands: TypeAlias = Mapping[str, click.Command]
"""A console's commands by name, in the order in which `help` lists them."""
ALIASES = {"?": "help", "exit": "bye", "quit": "bye"}
ANY_FOLDER = CompletionItem("", type="dir")
"""A completion that stands for the folders whose paths begin with what has been typed."""


class Session(Protocol):
    """The object that a console hands to each of its commands. All else on it is between them and its maker."""

    output: Output


class Bye(Exception):
    """The user's wish to leave the console, which the command `bye` raises."""


def command(function: Callable[..., int | None]) -> click.Command:
    """Make a command of a function. It has the function's name, less an underscore at the end."""
    made = click.command(function.__name__.removesuffix("_"), add_help_option=False)(click.pass_obj(function))
    made.options_metavar = "[OPTIONS]" if any(isinstance(param, click.Option) for param in made.params) else ""
    return made


def folders(*_: Any) -> list[CompletionItem]:
    """The `shell_complete` of an argument that is a folder."""
    return [ANY_FOLDER]


def with_help_and_bye(*own: click.Command, hint: str = "") -> Commands:
    """All the commands of a console: its `own`, then `help` and `bye`. `hint` ends the list that `help` shows."""

    def names(*_: Any) -> list[CompletionItem]:
        return [CompletionItem(name, help=entry.help) for name, entry in commands.items()]

    @command
    @click.argument("name", metavar="[COMMAND]", required=False, shell_complete=names)
    def help_(session: Session, name: str | None) -> None:
        """List the commands, or explain one."""
        if name is None:
            summaries = {each: entry.help for each, entry in commands.items()}
            ending = f"help COMMAND shows its arguments. {hint}".strip()
            session.output.answer(summaries, f"{table(['', ''], summaries.items())}\n\n{ending}")
        else:
            entry = look_up(commands, name)
            text = entry.get_help(click.Context(entry, info_name=entry.name))
            session.output.answer({entry.name: text}, text)

    @command
    def bye(session: Session) -> None:
        """Leave the console."""
        session.output.answer({})
        raise Bye

    commands = {str(entry.name): entry for entry in (*own, help_, bye)}
    return commands


def look_up(commands: Commands, name: str) -> click.Command:
    if found := commands.get(ALIASES.get(name, name)):
        return found
    raise ConfigError(f"there is no command {name!r}.{suggest(name, commands) or ' Type help for a list.'}")
