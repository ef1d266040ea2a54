"""The interactive prompt, with its history and completion."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from click.shell_completion import CompletionItem, ShellComplete
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output

from ..errors import Error
from .commands import ANY_FOLDER, Bye, Commands, Session, look_up
from .loop import run_line
from .text import label

HISTORY = "console_history"
# The word at the end of a line, as a shell would see it. Its last quote may still be open.
_LAST_WORD = re.compile(r"""(?:\\.|"[^"]*"?|'[^']*'?|[^\s"'\\])*\Z""")
_NEEDS_BACKSLASH = re.compile(r"""([\s"'\\])""")


def run_prompt(commands: Commands, session: Session, title: str, home: Path) -> None:
    """Run typed lines until `bye` or Ctrl-D. The prompt shows `title`, and keeps its history in the folder `home`."""
    session.output.interactive = True
    prompt = PromptSession[str](
        f"{label(title)}> ",
        history=_history(home / HISTORY),
        completer=ThreadedCompleter(CommandCompleter(commands, session)),
        complete_while_typing=False,
        output=create_output(sys.stderr),  # so that answers alone go to a redirected stdout
    )
    with suppress(Bye, EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                run_line(commands, session, prompt.prompt())


def _history(path: Path) -> History:
    try:
        if os.geteuid() == 0 and path.parent.stat().st_uid != 0:  # root's file would stop that user's backups
            return InMemoryHistory()
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError:  # the folder may be read-only
        return InMemoryHistory()
    return FileHistory(path)


class CommandCompleter(Completer):
    """The completion of the word before the cursor: a command's name, an option, or what an argument offers."""

    def __init__(self, commands: Commands, session: Session) -> None:
        self._commands = commands
        self._session = session

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        line = document.text_before_cursor
        last_word = _LAST_WORD.search(line)
        typed = last_word.group() if last_word else ""
        beginning = _unquoted(typed)
        with suppress(ValueError, Error):  # an open quote, an unknown command, or an argument that cannot tell now
            for item in self._candidates(shlex.split(line.removesuffix(typed)), beginning):
                if item.value.startswith(beginning) and item.value.isprintable():
                    text = _NEEDS_BACKSLASH.sub(r"\\\1", item.value)
                    yield Completion(text, -len(typed), display=item.value, display_meta=label(item.help or "", 70))

    def _candidates(self, earlier_words: list[str], beginning: str) -> Iterator[CompletionItem]:
        name, *arguments = earlier_words or ["help"]  # a line's first word is completed as the argument of help is
        completion = ShellComplete(look_up(self._commands, name), {"obj": self._session}, name, complete_var="")
        for item in completion.get_completions(arguments, beginning):
            yield from _folders(beginning) if item is ANY_FOLDER else [item]


def _folders(beginning: str) -> Iterator[CompletionItem]:
    """The folders whose paths begin so. Hidden ones are offered only once their dot has been typed."""
    at_new_name = not beginning.rpartition("/")[2]
    for rest in PathCompleter(only_directories=True, expanduser=True).get_completions(
        Document(beginning), CompleteEvent()
    ):
        if not (at_new_name and rest.text.startswith(".")):
            yield CompletionItem(f"{beginning}{rest.text}/")


def _unquoted(word: str) -> str:
    """The word without its quotes and backslashes, even if its last quote is still open."""
    for closing in ("", '"', "'"):
        with suppress(ValueError):
            return "".join(shlex.split(word + closing))
    return word
