"""Output that never holds up its writer: a reader that has stopped reading must not stop a job, or its abort."""

import io
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast

from ..console.streams import discard
from ..errors import Error
from ..simulation.waiting import wait_for

MAX_WAITING = 10_000  # writes; beyond that the oldest are dropped
EXIT_PATIENCE = 2.0  # seconds that an interrupted command waits for its readers
IDLE_PATIENCE = 1.0  # seconds that a thread waits for more text, since starting one holds up the writer


class QueuedStream(io.TextIOBase):
    """A stream that a thread of its own passes on to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._waiting: deque[str] = deque(maxlen=MAX_WAITING)
        self._dropped = 0
        self._written: Future[None] = Future()  # done whenever nothing waits or is being written
        self._written.set_result(None)
        self._error: OSError | None = None
        self._has_thread = False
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
                if self._written.done():
                    self._wake_thread()
                    self._written = Future()
        return len(text)

    def drain(self, seconds: float | None = None) -> bool:
        """Wait until all is written, and say whether it is. Raises if the last write failed."""
        if not wait_for(self._written, seconds):
            return False
        if (error := self._error) is not None:
            self._error = None
            discard(self._stream)
            raise Error(f"cannot write the output: {error.strerror}.")
        return True

    def _wake_thread(self) -> None:
        if self._has_thread:
            self._changed.notify()
        else:
            threading.Thread(target=self._pass_on, name="ccwf output", daemon=True).start()
            self._has_thread = True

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
        """Return the next text to write. If none comes for a while, return an empty one, which ends the thread."""
        with self._changed:
            if not self._waiting:
                if not self._written.done():  # an interrupt in `write` can leave the previous, done future here
                    self._written.set_result(None)
                self._changed.wait(IDLE_PATIENCE)
            if dropped := self._dropped:
                self._dropped = 0
                return f"({dropped:,} lines are left out, since nothing read them)\n"
            if self._waiting:
                return self._waiting.popleft()
            self._has_thread = False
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
                _drain(streams)
                raise
            _drain(streams)
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            if _drain(streams, EXIT_PATIENCE):
                raise SystemExit(130) from None
        os._exit(130)  # as Python exits it flushes the streams, and would wait for their readers again


def drain(stream: TextIO, seconds: float | None = None) -> None:
    """Wait until all is written, if the stream is a queued one."""
    if isinstance(stream, QueuedStream):
        stream.drain(seconds)


def _drain(streams: list[QueuedStream], seconds: float | None = None) -> bool:
    written = True
    for stream in streams:
        with suppress(Error):
            written &= stream.drain(seconds)
    return written
