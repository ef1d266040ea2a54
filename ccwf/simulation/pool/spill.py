"""Keeping many sites' models out of memory: updates wait on the disk, and equal result files are one file."""

import asyncio
import itertools
import os
import shutil
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...errors import Error
from ...runtime.shared_process import WriteResult
from ...tensors.buffers import Bytes, map_read_only
from ...tensors.layout import Layout
from ...tensors.packed import Packed, Source

IN_MEMORY = 16 * 1024  # bytes; an update up to this size stays in memory, where it takes less than its site does


class Spilled:
    """A model that waits in a file, and is read in ranges or mapped whole. The file is deleted with this object."""

    def __init__(self, layout: Layout, path: Path) -> None:
        self.layout = layout
        self._path = path
        self._mapped: weakref.ref[Packed] | None = None
        weakref.finalize(self, path.unlink, missing_ok=True)

    async def read(self, offset: int, length: int) -> Bytes:
        return np.fromfile(self._path, np.uint8, length, offset=offset)

    async def load(self) -> Packed:
        model = self._mapped() if self._mapped else None
        if model is None:
            with self._path.open("rb") as file:
                model = Packed(self.layout, map_read_only(file.fileno(), self.layout.nbytes))
            self._mapped = weakref.ref(model)
        return model


class Spill:
    """The files of one run that stand in for memory: the sites' updates, and the one copy of each result."""

    def __init__(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)  # a run that was killed may have left it
        directory.mkdir(parents=True)
        self._directory = directory
        self._names = itertools.count()
        self._written: weakref.WeakKeyDictionary[Packed, tuple[Path, str]] = weakref.WeakKeyDictionary()
        self._writing = threading.Lock()

    async def keep(self, model: Packed) -> Source:
        """Return the model as a `Spilled` file, or as it is if it is small."""
        if model.layout.nbytes <= IN_MEMORY:
            return model
        path = self._directory / str(next(self._names))
        try:
            await asyncio.to_thread(path.write_bytes, model.data.data)
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None
        return Spilled(model.layout, path)

    def write_once(self, model: Packed, path: Path, write: WriteResult) -> str:
        """Write a site's result, and return its SHA-256. A model that was written before gets a hard link to that file.

        The earlier file is what `write` would make, since a `Packed` is read from one commit.
        """
        with self._writing:
            for earlier, (earlier_path, _) in list(self._written.items()):
                if earlier_path == path:  # that file is about to be replaced
                    del self._written[earlier]
            if model in self._written:
                earlier_path, sha256 = self._written[model]
                with suppress(OSError):  # the file system may have no hard links, or this file as many as it can
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.unlink(missing_ok=True)
                    os.link(earlier_path, path)
                    return sha256
            sha256 = write(model, path)
            self._written[model] = (path, sha256)
            return sha256
