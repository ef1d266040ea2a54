"""File names on a machine whose locale is not UTF-8. Jobs, settings and messages are UTF-8 everywhere."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import ConfigError


def restart_in_utf8() -> None:
    """For a command: where Python takes file names for ASCII, start again in its UTF-8 mode, which children inherit."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "PYTHONUTF8": "1"})


def as_file_name(name: str) -> str:
    """`name`, with percent escapes if this locale cannot spell it."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        from urllib.parse import quote

        return quote(name)
    return name


def as_text(file_name: str) -> str:
    """A file's name, with the bytes that this locale could not read taken as UTF-8."""
    return file_name.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def refusing_unspellable_names() -> Iterator[None]:
    """Such a name fails in whichever call first meets it, so the commands and the public functions catch it once."""
    try:
        yield
    except UnicodeEncodeError as error:
        remedy = "Rename it" if sys.getfilesystemencoding() == "utf-8" else "Run Python with PYTHONUTF8=1, or rename it"
        raise ConfigError(f"the name {error.object!a:.200} cannot be written in {error.encoding}. {remedy}.") from None
