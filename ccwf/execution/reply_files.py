"""The nameless files that hold the large models which an executor's process has sent, such as its updates."""

import os
import tempfile
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..tensors.buffers import Bytes, allocate, map_read_only
from ..wire.framing import Fill

IN_FILE_FROM = 32 * 2**20  # bytes of a model that the engine keeps in a file
_PIECE = 2 * 2**20  # bytes that are copied from a stream to a file at a time
_SPARE_FILES = 2  # a site keeps the updates of two rounds at most


class _NamelessFile:
    """An open file that has no name, and so is gone once this object is."""

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class ReplyFiles:
    """The engine's files for large models, in `directory`. `page_out` can free the memory of a model in a file.

    A file is used again once nothing refers to its model, since the kernel takes several times longer to provide
    fresh pages than to copy into them. With `lends`, the executor's process may write a model into the next file
    itself, which saves two copies. It could then change that model later, so a confined process is lent nothing.

    One thread at a time may call the methods.
    """

    def __init__(self, directory: Path, *, lends: bool = False) -> None:
        self._directory = directory
        self._lends = lends
        self._next: _NamelessFile | None = None
        self._spare: deque[_NamelessFile] = deque(maxlen=_SPARE_FILES)
        self._is_lent = False

    def lend(self) -> list[int]:
        """The descriptor of the next file, or none if that may not be lent or cannot be made."""
        if self._lends:
            if self._spare:  # it has its pages already, and a file that was lent in vain may have none
                self._next = None
            with suppress(OSError):
                descriptor = self._next_file().descriptor
                self._is_lent = True
                return [descriptor]
        return []

    def take_lent(self, size: int) -> Bytes | None:
        """The model that the executor's process has written into the lent file. None if there is no such model."""
        if not self._is_lent or os.fstat(self._next_file().descriptor).st_size < size:
            return None
        return self._take_next(size)

    def receive(self, fill: Fill, size: int) -> Bytes:
        """Read a model from a stream into the next file. If the disk cannot take it, it goes into memory after all."""
        buffer = np.empty(_PIECE, np.uint8)
        piece = buffer[:0]  # read from the stream, and perhaps not yet in the file
        written = 0
        try:
            descriptor = self._next_file().descriptor
            while written < size:
                piece = buffer[: size - written]
                fill(piece.data)
                write_at(descriptor, piece, written)
                written += piece.size
        except OSError:
            data = allocate(size)
            if written:
                data[:written] = map_read_only(descriptor, written)
            data[written : written + piece.size] = piece
            self._drop_files()  # which gives a full disk its room back
            fill(data[written + piece.size :].data)
            return data
        return self._take_next(size)

    def _next_file(self) -> _NamelessFile:
        if self._next is None:
            self._next = self._spare.pop() if self._spare else _NamelessFile(self._directory)
        return self._next

    def _take_next(self, size: int) -> Bytes:
        file = self._next_file()
        data = map_read_only(file.descriptor, size)
        weakref.finalize(data, self._spare.append, file).atexit = False  # every view of `data` keeps it alive
        self._next = None
        self._is_lent = False
        return data

    def _drop_files(self) -> None:
        self._next = None
        self._is_lent = False
        self._spare.clear()


def goes_in_file(size: int) -> bool:
    return size >= IN_FILE_FROM


def write_at(descriptor: int, data: Bytes, offset: int) -> None:
    """Write all of `data` into a file, or raise an OSError."""
    written = 0
    while written < data.size:
        written += os.pwrite(descriptor, data[written:].data, offset + written)
