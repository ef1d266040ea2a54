"""Reading a small text file as editors save it, and the characters that no name may hold."""

import json
import re
from pathlib import Path

from ..errors import ConfigError, escaped

MAX_TEXT_BYTES = 2**20
# Controls, line and direction marks, and undecodable bytes. `str.isprintable` differs between Python versions.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path) -> str:
    """The file's text, with LF for each line end. It is UTF-8, unless a byte order mark says otherwise."""
    shown = escaped(str(path))
    try:
        if not path.is_file():  # opening a pipe would block
            raise ConfigError(f"{shown}: {'this is not a file' if path.exists() else 'no such file'}.")
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{shown}: cannot read it: {error.strerror}.") from None
    return decode_text(data, shown)


def decode_text(data: bytes, shown: str) -> str:
    """As `read_text`, for the contents of the file that messages call `shown`."""
    if len(data) > MAX_TEXT_BYTES:
        raise ConfigError(f"{shown}: the file is larger than {MAX_TEXT_BYTES >> 20} MiB.")
    try:
        text = data.decode(json.detect_encoding(data[:3]))  # given more than the mark, it would go on to guess
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{shown}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{shown}:1: this is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
