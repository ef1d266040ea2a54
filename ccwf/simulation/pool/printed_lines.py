"""What a job's code prints in a worker, line by line for the log of the site whose task it is."""

import codecs
import io
import threading
from collections.abc import Callable
from typing import Any

from ...process.attend import MAX_LINE


class PrintedLines(io.RawIOBase):
    """A stream that stands in for a worker's stdout and stderr, and hands what is written to `on_lines`.

    One stream serves all tasks of all sites, since a logging handler keeps the stream that it first saw.
    """

    name = "<output>"

    def __init__(self, on_lines: Callable[[list[str]], None]) -> None:
        self._on_lines = on_lines
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._lock = threading.RLock()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._lock:
            text = self._unfinished + self._decoder.decode(bytes(data))
            *lines, self._unfinished = text.replace("\r", "\n").split("\n")
            self._pass_on(lines)
            if len(self._unfinished) >= MAX_LINE:
                self.end_line()
        return memoryview(data).nbytes

    def end_line(self) -> None:
        with self._lock:
            self._pass_on([self._unfinished])
            self._unfinished = ""

    def fileno(self) -> int:
        """The worker's own stderr, for faulthandler and subprocesses, which need a real file."""
        return 2

    def close(self) -> None:
        """Do nothing. A job's code may close its stdout, and the next site's task needs it too."""

    def _pass_on(self, lines: list[str]) -> None:
        pieces = [line[at : at + MAX_LINE] for line in lines for at in range(0, len(line), MAX_LINE)]
        if pieces:
            self._on_lines(pieces)
