"""The file format of checkpoints and state snapshots: some bytes, some models, and a checksum.

"ccwf-stored", version (1 byte), length of the index (8, big-endian)
the index in MessagePack: [body, the tensors of each model]
each model's bytes, from a multiple of 64, or of 4,096 for a model of 4 MiB or more
the XXH3-128 of all that came before, which finds damage and proves nothing else

In format 1 a tensor is its name, dtype and shape. Format 2 adds the other fields of `Tensor`.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ..codec import decode, encode
from ..disk import replacing
from ..errors import Error, ProtocolError, too_new
from .layout import Layout, Tensor
from .packed import Packed

_MAGIC = b"ccwf-stored"
_VERSION = 2
_HEADER = struct.Struct(">11sBQ")
_DIGEST = 16  # bytes
_PAGE = 4096
_PIECE = 4 * 2**20  # part of the format; and no less than buffers.LARGE, from which a model's memory starts on a page


class SnapshotFile(NamedTuple):
    """The content of a checkpoint or of a site's saved state: encoded values, and the models that they refer to."""

    body: bytes
    models: Sequence[Packed]
    version: int = _VERSION
    """Lower only for a file of an earlier release, or its copy, which must have the checksum that is on record."""

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for part in self._parts():
            digest.update(part)
        return digest.digest()

    def write(self, path: Path) -> bytes:
        """Put the whole file on the disk under its name, or nothing. Returns its digest."""
        digest = xxhash.xxh3_128()
        try:
            with replacing(path, tag=f".{os.urandom(4).hex()}") as partial, partial.open("r+b", buffering=0) as file:
                for part in self._parts():
                    digest.update(part)
                    _write(file, part)
                _write(file, digest.digest())
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}. Make room there, then resume the job") from None
        return digest.digest()

    def _parts(self) -> Iterator[bytes | memoryview]:
        layouts = [model.layout.tensors for model in self.models]
        described = [[tensor[:3] for tensor in tensors] for tensors in layouts] if self.version == 1 else layouts
        index = encode((self.body, described))
        yield _HEADER.pack(_MAGIC, self.version, len(index)) + index
        size = _HEADER.size + len(index)
        for model in self.models:
            yield bytes(padding := _padding(size, model.layout))
            size += padding + model.data.size
            yield from (model.data[at : at + _PIECE].data for at in range(0, model.data.size, _PIECE))


def _padding(offset: int, layout: Layout) -> int:
    return -offset % (_PAGE if layout.nbytes >= _PIECE else 64)


def _write(file: FileIO, part: bytes | memoryview) -> None:
    """Write all of `part`.

    Whole pieces bypass the page cache where they can, because filling it is slow. `tests.benchmarks.tuning` has
    both times.
    """
    rest = memoryview(part)
    direct = getattr(os, "O_DIRECT", 0)
    if len(rest) == _PIECE and direct:
        with suppress(OSError):  # unaligned memory, or a file system without it; a full disk shows again below
            fcntl.fcntl(file, fcntl.F_SETFL, direct)
            rest = rest[file.write(rest) :]
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
    while rest:
        rest = rest[file.write(rest) :]


def read_snapshot(path: Path, digest: bytes | None = None) -> SnapshotFile:
    """Open a file, and check it against its checksum and `digest`. Its models are mapped, and so take no memory."""
    try:
        with path.open("rb") as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        magic, version, length = _HEADER.unpack_from(data.data)
        found = data[-_DIGEST:].tobytes()
        if magic == _MAGIC and version > _VERSION:
            raise Error(too_new(path, version, _VERSION))
        if xxhash.xxh3_128_digest(data[:-_DIGEST].data) != found or digest not in (None, found):
            raise ValueError("wrong checksum")
        at = _HEADER.size + length
        body, layouts = decode(data[_HEADER.size : at].data, tuple[bytes, list[list[Tensor]]])
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, struct.error, ProtocolError):
        raise Error(f"{path} is damaged or cut short") from None
    models = []
    for layout in map(Layout, layouts):
        at += _padding(at, layout)
        models.append(Packed(layout, data[at : at + layout.nbytes]))
        at += layout.nbytes
    if at != data.size - _DIGEST:
        raise Error(f"{path} is damaged or cut short")
    return SnapshotFile(body, models, version)
