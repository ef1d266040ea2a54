"""Output that never holds up its writer: a reader that has stopped reading must not stop a job, or its abort."""

import io
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast

from ..errors import Error
from ..report.text import discard
from ..simulation.run import SIGNAL_CHECK

MAX_WAITING = 10_000  # writes; beyond that the oldest are dropped
LAST_WORDS = 2.0  # seconds that an interrupted command waits for its readers


class QueuedStream(io.TextIOBase):
    """A stream that a thread of its own passes on to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._waiting: deque[str] = deque(maxlen=MAX_WAITING)
        self._dropped = 0
        self._writing = False
        self._error: OSError | None = None
        self._changed = threading.Condition()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        if text:
            with self._changed:
                self._dropped += len(self._waiting) == MAX_WAITING
                self._waiting.append(text)
                if not self._writing:
                    threading.Thread(target=self._pass_on, name="ccwf output", daemon=True).start()
                    self._writing = True
        return len(text)

    def drain(self, seconds: float = math.inf) -> bool:
        """Wait until all is written, and say whether it is. Raises if the last write failed."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while self._writing:
                if time.monotonic() > deadline:
                    return False
                self._changed.wait(SIGNAL_CHECK)
        if (error := self._error) is not None:
            self._error = None
            discard(self._stream)
            raise Error(f"cannot write the output: {error.strerror}.")
        return True

    def _pass_on(self) -> None:
        while text := self._next():
            try:
                self._stream.write(text)
                self._stream.flush()
                self._error = None
            except BrokenPipeError:  # a reader that has left, such as `head`, is no error
                discard(self._stream)
            except OSError as error:  # a full disk costs a line, and must not cost the job
                self._error = error
            except ValueError:  # the stream is closed
                pass

    def _next(self) -> str:
        with self._changed:
            if dropped := self._dropped:
                self._dropped = 0
                return f"({dropped:,} lines are left out, since nothing read them)\n"
            if self._waiting:
                return self._waiting.popleft()
            self._writing = False
            self._changed.notify_all()
            return ""


@contextmanager
def queued_output() -> Iterator[list[QueuedStream]]:
    """Queue stdout and stderr, and yield the two. An interrupt ends the process even if they are never read."""
    streams = [QueuedStream(sys.stdout), QueuedStream(sys.stderr)]
    try:
        with redirect_stdout(cast(TextIO, streams[0])), redirect_stderr(cast(TextIO, streams[1])):
            try:
                yield streams
            except (Exception, SystemExit):
                _drain(streams, math.inf)
                raise
            _drain(streams, math.inf)
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            if _drain(streams, LAST_WORDS):
                raise SystemExit(130) from None
        os._exit(130)  # as Python exits it flushes the streams, and would wait for their readers again


def _drain(streams: list[QueuedStream], seconds: float) -> bool:
    written = True
    for stream in streams:
        with suppress(Error):
            written &= stream.drain(seconds)
    return written
