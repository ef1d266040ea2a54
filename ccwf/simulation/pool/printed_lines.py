"""What a job's code prints in a worker, line by line for the log of the site whose task it is."""

import io
import threading
from collections.abc import Callable
from typing import Any

from ...logs.output_lines import OutputLines


class PrintedLines(io.RawIOBase):
    """A stream that stands in for a worker's stdout and stderr, and hands what is written to `on_lines`.

    One stream serves all tasks of all sites, since a logging handler keeps the stream that it first saw.
    """

    name = "<output>"

    def __init__(self, on_lines: Callable[[list[str]], None]) -> None:
        self._on_lines = on_lines
        self._lines = OutputLines()
        self._lock = threading.RLock()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._lock:
            self._pass_on(self._lines.add(bytes(data)))
        return memoryview(data).nbytes

    def end_line(self) -> None:
        with self._lock:
            self._pass_on(self._lines.end_line())

    def fileno(self) -> int:
        """The worker's own stderr, for faulthandler and subprocesses, which need a real file."""
        return 2

    def close(self) -> None:
        """Do nothing. A job's code may close its stdout, and the next site's task needs it too."""

    def _pass_on(self, lines: list[str]) -> None:
        if lines:
            self._on_lines(lines)
