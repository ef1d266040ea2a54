"""File names: those that a site may give a file, and any on a machine whose locale is not UTF-8.

Jobs, settings and messages are UTF-8 everywhere.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import ConfigError

MAX_PARTS = 16  # of a name: its folders and its last part
MAX_NAME_BYTES = 255  # of a whole name, with its folders


def file_name_fault(name: str) -> str | None:
    """Why a file from a site cannot have this name, in words that follow "its name", or None. They do not quote it."""
    parts = name.split("/")
    if not name.isprintable() or "\\" in name:
        return "has a backslash, or a character that cannot be printed"
    if not all(parts):
        return "is not a relative path such as plots/roc.png"
    if any(part.startswith(".") for part in parts):  # besides `..`, other programs obey folders such as `.git`
        return "has a part that begins with a dot"
    if len(parts) > MAX_PARTS or len(name.encode()) > MAX_NAME_BYTES:
        return f"has more than {MAX_PARTS} parts or {MAX_NAME_BYTES} bytes"
    return None


def restart_in_utf8() -> None:
    """Restart the command in Python's UTF-8 mode if it takes file names for ASCII. Its children inherit the mode."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "PYTHONUTF8": "1"})


def as_file_name(name: str) -> str:
    """Return `name`, with percent escapes if this locale cannot spell it."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        from urllib.parse import quote

        return quote(name)
    return name


def as_text(file_name: str) -> str:
    """Return a file's name, with the bytes that this locale could not read taken as UTF-8."""
    return file_name.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def refusing_unspellable_names() -> Iterator[None]:
    """Turn the failure to encode a file name into a ConfigError that says what to do.

    Such a name fails in whichever call first meets it, so the commands and the public functions catch that once.
    """
    try:
        yield
    except UnicodeEncodeError as error:
        remedy = "Rename it" if sys.getfilesystemencoding() == "utf-8" else "Run Python with PYTHONUTF8=1, or rename it"
        raise ConfigError(f"the name {error.object!a:.200} cannot be written in {error.encoding}. {remedy}.") from None
