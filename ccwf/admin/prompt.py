"""The interactive console: history and completion."""

import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output

from ..console.text import label
from ..errors import Error
from ..protocol import requests as r
from . import jobs
from .commands import ALIASES, COMMANDS, Bye
from .console import run_line
from .console_session import ConsoleSession

HISTORY = "console_history"
_LAST_WORD = re.compile(r"""(?:\\.|"[^"]*"?|'[^']*'?|[^\s"'\\])*\Z""")


def run_prompt(session: ConsoleSession) -> None:
    session.interactive = True
    overview, name = jobs.overview(session.link), session.kit.identity.name
    connected = sum(site.state == "connected" for site in overview.sites)
    session.note(f"Connected as {name}. Sites connected: {connected} of {len(overview.sites)}. Type ? for help.")
    prompt = PromptSession[str](
        f"{label(session.kit.project)}> ",
        history=_history(session.kit.directory / HISTORY),
        completer=ThreadedCompleter(Words(session)),
        complete_while_typing=False,
        output=create_output(sys.stderr),  # so that answers alone go to a redirected stdout
    )
    with suppress(Bye, EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                run_line(session, prompt.prompt())


def _history(path: Path) -> History:
    try:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError:  # a kit may be read-only
        return InMemoryHistory()
    return FileHistory(path)


class Words(Completer):
    def __init__(self, session: ConsoleSession) -> None:
        self._session = session

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        line = document.text_before_cursor
        typed = last.group() if (last := _LAST_WORD.search(line)) else ""
        with suppress(ValueError, Error, OSError):  # an open quote, no server, or no such folder
            before = shlex.split(line[: len(line) - len(typed)])
            start = _unquoted(typed)
            for word, about in self._candidates(before, start):
                if word.startswith(start) and word.isprintable():
                    text = re.sub(r"""([\s"'\\])""", r"\\\1", word)
                    yield Completion(text, -len(typed), display=word, display_meta=label(about, 70))

    def _candidates(self, before: list[str], start: str) -> Iterator[tuple[str, str]]:
        command = COMMANDS.get(ALIASES.get(before[0], before[0])) if before else COMMANDS["help"]
        if command is None:
            return
        options = {param.opts[0]: param for param in command.params if isinstance(param, click.Option)}
        if start.startswith("-"):
            yield from ((flag, option.help or "") for flag, option in options.items())
            return
        match argument := _next_argument(command, options, before[1:]):
            case click.Argument(type=click.Choice(choices=choices)):
                yield from ((choice, "") for choice in choices)
            case click.Argument(name="command"):
                yield from ((name, entry.help or "") for name, entry in COMMANDS.items())
            case click.Argument(name="job"):
                found = self._session.link.ask(r.ListJobs("", start[:36], 50), until=time.monotonic() + 2)
                yield from ((job.job_id, f"{job.job_name} {job.status}") for job in found)
            case click.Argument(name="sites" | "machines"):
                yield from ((word, "") for word in ("server", "client", "all") if argument.name == "machines")
                overview = self._session.link.ask(r.GetOverview(), until=time.monotonic() + 2)
                yield from ((site.name, site.state) for site in overview.sites)
            case click.Argument(name="folder"):
                parent = start[: start.rfind("/") + 1]
                with os.scandir(os.path.expanduser(parent or ".")) as entries:  # noqa: PTH111
                    names = sorted(entry.name for entry in entries if entry.is_dir())
                yield from ((f"{parent}{name}/", "") for name in names if name[0] != "." or start != parent)


def _next_argument(command: click.Command, options: dict[str, click.Option], words: list[str]) -> click.Argument | None:
    """None where an option's value comes next, or nothing does."""
    given, rest = 0, iter(words)
    for word in rest:
        if word in options and not options[word].is_flag and next(rest, None) is None:
            return None
        given += not word.startswith("-")
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    return next((each for place, each in enumerate(arguments) if place == given or each.nargs == -1), None)


def _unquoted(word: str) -> str:
    for closing in ("", '"', "'"):
        with suppress(ValueError):
            return "".join(shlex.split(word + closing))
    return word
