"""Keeping many sites' models out of memory: updates wait on the disk, and equal result files are one file."""

import asyncio
import itertools
import mmap
import os
import shutil
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...errors import Error
from ...tensors.buffers import Bytes
from ...tensors.layout import Layout
from ...tensors.model_files import write_model
from ...tensors.origin import Origin
from ...tensors.packed import Packed, Source

IN_MEMORY = 16 * 1024  # bytes; a smaller update costs less than the rest of its site


class Spilled:
    """Its file goes when it does."""

    def __init__(self, layout: Layout, path: Path) -> None:
        self.layout, self._path = layout, path
        self._mapped: weakref.ref[Packed] | None = None
        weakref.finalize(self, path.unlink, missing_ok=True)

    async def read(self, offset: int, length: int) -> Bytes:
        return np.fromfile(self._path, np.uint8, length, offset=offset)

    async def load(self) -> Packed:
        if (model := self._mapped() if self._mapped else None) is None:
            with self._path.open("rb") as file:
                model = Packed(
                    self.layout, np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
                )
            self._mapped = weakref.ref(model)
        return model


class Spill:
    def __init__(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)  # of a run that was killed
        directory.mkdir(parents=True)
        self._directory, self._names = directory, itertools.count()
        self._written: weakref.WeakKeyDictionary[Packed, tuple[Path, str]] = weakref.WeakKeyDictionary()
        self._writing = threading.Lock()

    async def keep(self, model: Packed) -> Source:
        if model.layout.nbytes <= IN_MEMORY:
            return model
        path = self._directory / str(next(self._names))
        try:
            await asyncio.to_thread(path.write_bytes, model.data.data)
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None
        return Spilled(model.layout, path)

    def write_model(self, model: Packed, path: Path, origin: Origin) -> str:
        """A `Packed` is read from one commit, so it always comes with the same `origin`."""
        with self._writing:
            for earlier in [earlier for earlier, (source, _) in self._written.items() if source == path]:
                del self._written[earlier]  # that file is about to be replaced
            if model in self._written:
                with suppress(OSError):  # a file system has no links, or a file has as many as it can
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.unlink(missing_ok=True)
                    os.link(self._written[model][0], path)
                    return self._written[model][1]
            self._written[model] = path, write_model(model, path, origin)
            return self._written[model][1]
