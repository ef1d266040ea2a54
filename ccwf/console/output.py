"""Where a console's commands put their answers: as text for people, or as JSON for programs."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

import click

from ..errors import ConfigError, Error
from .text import printable

INTERRUPTED = 130  # the exit code that a shell gives a command which Ctrl-C has ended


@dataclass
class Output:
    """A console's side of the conversation. Answers go to stdout, and notes and questions to stderr."""

    show: Callable[[str, TextIO], None]
    """Prints a line as it is."""
    as_json: bool = False
    interactive: bool = False
    """Whether a person is at the prompt, and so can be asked questions."""

    def answer(self, value: object, text: str = "") -> None:
        """Print `value` as a line of JSON, or else `text`, which must be safe for a terminal already."""
        if self.as_json:
            text = _strict_json(value)
        if text:
            self.show(text, sys.stdout)

    def note(self, text: str) -> None:
        self.show(printable(text), sys.stderr)

    def confirm(self, question: str) -> None:
        """Raise an Error if the person at the prompt says no. A script is not asked."""
        if self.interactive and not click.confirm(printable(question), err=True):
            raise Error("nothing was done.")

    def failed(self, error: Error) -> int:
        """Tell of a command's failure, and return its exit code."""
        if isinstance(error, ConfigError):
            return self._failure("ConfigError", list(error.faults), 2)
        return self._failure(type(error).__name__, [str(error)], 1)

    def interrupted(self) -> int:
        """Tell that Ctrl-C has ended a command, and return its exit code."""
        return self._failure("Interrupted", ["Interrupted."], INTERRUPTED)

    def _failure(self, kind: str, lines: list[str], exit_code: int) -> int:
        if self.as_json:
            self.answer({"error": {"type": kind, "message": "\n".join(lines)}, "exit_code": exit_code})
        else:
            for line in lines:
                self.note(line)
        return exit_code


def _strict_json(value: object) -> str:
    """One line of JSON in ASCII, with null for each number that is not finite.

    msgspec's encoder would not do. It leaves other sites' text unescaped, C1 control characters included, and it
    refuses the lone surrogates by which Python holds a path that is not in UTF-8.
    """
    lenient = json.dumps(value, default=str)
    return json.dumps(json.loads(lenient, parse_constant=lambda name: None))
