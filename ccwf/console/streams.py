"""Writing to stdout and stderr, whose reader may have left."""

import os
from contextlib import suppress
from typing import IO


def write_line(text: str, stream: IO[str]) -> None:
    """Write a line and flush it. A reader that has left, such as `head`, is no error."""
    try:
        print(f"{text}\n", end="", file=stream, flush=True)  # in one write, so that threads' lines do not mix
    except BrokenPipeError:
        discard(stream)


def discard(stream: IO[str]) -> None:
    """Point a stream that has failed at the null device.

    What could not be written stays in its buffer, where it would fail again at exit and change the exit code.
    """
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
