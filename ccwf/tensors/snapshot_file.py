"""The file format of checkpoints and state snapshots: some bytes, some models, and a checksum.

"ccwf-stored", version (1 byte), length of the index (8, big-endian)
the index in MessagePack: [body, the tensors of each model]
each model's bytes, from a multiple of 64, or of 4,096 for a model of 4 MiB or more
the XXH3-128 of all that came before, which finds damage and proves nothing else

In format 1 a tensor is its name, dtype and shape. Format 2 adds the other fields of `Tensor`.

A file has format 3 only if a model in it has a frozen part. Its index then ends with a `FrozenRef` or nil for each
model, and it holds only such a model's changing part. The frozen part is the one model of a file beside it, which is
named for its digest, and which all files in the folder share.
"""

import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..codec import decode, encode
from ..disk import replacing
from ..errors import DiskFault, Error, ProtocolError, too_new
from .buffers import map_read_only
from .frozen.split_model import FrozenPart, FrozenRef, SplitModel, changing_part, checked_part, ref_of
from .layout import Layout, Tensor, TensorError
from .packed import Packed

_MAGIC = b"ccwf-stored"
_VERSION = 2
_WITH_FROZEN_PARTS = 3  # the latest format
FROZEN_PREFIX = "frozen-"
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
        for model in self.models:
            if isinstance(model, SplitModel):
                _store_frozen(model.frozen, _frozen_path(path, model.digest))
        digest = xxhash.xxh3_128()
        try:
            with replacing(path, tag=f".{os.urandom(4).hex()}") as partial, partial.open("r+b", buffering=0) as file:
                for part in self._parts():
                    digest.update(part)
                    _write(file, part)
                _write(file, digest.digest())
        except OSError as error:
            raise DiskFault(f"cannot write {path}: {error.strerror}") from None
        return digest.digest()

    def _parts(self) -> Iterator[bytes | memoryview]:
        layouts = [model.layout.tensors for model in self.models]
        described = [[tensor[:3] for tensor in tensors] for tensors in layouts] if self.version == 1 else layouts
        refs = [ref_of(model) if isinstance(model, SplitModel) else None for model in self.models]
        index = encode((self.body, described, refs) if any(refs) else (self.body, described))
        yield _HEADER.pack(_MAGIC, _WITH_FROZEN_PARTS if any(refs) else self.version, len(index)) + index
        size = _HEADER.size + len(index)
        for model in map(changing_part, self.models):
            yield bytes(padding := _padding(size, model.layout))
            size += padding + model.data.size
            yield from (model.data[at : at + _PIECE].data for at in range(0, model.data.size, _PIECE))


class _Index(NamedTuple):
    """What a file says before the bytes of its models."""

    body: bytes
    tensors: list[list[Tensor]]
    frozen: Sequence[FrozenRef | None] = ()


def _frozen_path(beside: Path, digest: bytes) -> Path:
    return beside.with_name(FROZEN_PREFIX + digest.hex())


def _store_frozen(part: FrozenPart, path: Path) -> None:
    """Write a frozen part, unless this process has written or checked that file, and it has not been touched since.

    A file that is merely there may be damaged, and every later checkpoint would depend on it.
    """
    with part.writing:
        if _is_untouched(path, part.files.get(path)):
            return
        intact = (other for other, then in part.files.copy().items() if _is_untouched(other, then))
        if not _link(next(intact, None), path):
            SnapshotFile(b"", [part]).write(path)
        with suppress(OSError):
            part.files[path] = path.stat()


def _link(source: Path | None, path: Path) -> bool:
    """Give `source` a second name, if that can be done. So the thousands of sites of a pool share one file."""
    if source is None:
        return False
    try:
        if not (path.exists() and path.samefile(source)):
            with replacing(path, tag=f".{os.urandom(4).hex()}") as partial:
                partial.unlink()
                os.link(source, partial)
    except OSError:
        return False
    return True


def _is_untouched(path: Path, then: os.stat_result | None) -> bool:
    identity = attrgetter("st_ino", "st_size", "st_mtime_ns")
    with suppress(OSError):
        return then is not None and bool(identity(path.stat()) == identity(then))
    return False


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
            data = map_read_only(file.fileno(), os.fstat(file.fileno()).st_size)
        magic, version, length = _HEADER.unpack_from(data.data)
        found = data[-_DIGEST:].tobytes()
        if magic == _MAGIC and version > _WITH_FROZEN_PARTS:
            raise Error(too_new(path, version, _WITH_FROZEN_PARTS))
        if xxhash.xxh3_128_digest(data[:-_DIGEST].data) != found or digest not in (None, found):
            raise ValueError("wrong checksum")
        at = _HEADER.size + length
        index: _Index = decode(data[_HEADER.size : at].data, _Index)
    except OSError as error:
        raise DiskFault(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, struct.error, ProtocolError):
        raise DiskFault(f"{path} is damaged or cut short") from None
    models = []
    for layout, ref in zip_longest(map(Layout, index.tensors), index.frozen[: len(index.tensors)]):
        stored, frozen = (layout, layout) if ref is None else ref.layouts(layout)
        at += _padding(at, stored)
        model = Packed(stored, data[at : at + stored.nbytes])
        models.append(model if ref is None else SplitModel(layout, model, _read_frozen(path, ref, frozen)))
        at += stored.nbytes
    if at != data.size - _DIGEST:
        raise DiskFault(f"{path} is damaged or cut short")
    return SnapshotFile(index.body, models, min(version, _VERSION))


def _read_frozen(beside: Path, ref: FrozenRef, layout: Layout) -> FrozenPart:
    """Open a frozen part. It is checked against its digest, since no other checksum ties the two files together."""
    path = _frozen_path(beside, ref.digest)
    try:
        status = path.stat()
        found = [] if frozen_files(path) else read_snapshot(path).models
        if [model.layout.tensors for model in found] != [layout.tensors]:
            raise TensorError("it has other tensors")
        part = checked_part(found[0], ref.digest)
    except OSError as error:
        raise DiskFault(f"cannot read {path}: {error.strerror}") from None
    except TensorError:
        raise DiskFault(f"{path} is damaged or cut short") from None
    part.files[path] = status
    return part


def frozen_files(path: Path) -> list[Path]:
    """The files of the frozen parts that a file needs. This reads only its index, which is not checked."""
    try:
        with path.open("rb") as file:
            _, version, length = _HEADER.unpack(file.read(_HEADER.size))
            if version != _WITH_FROZEN_PARTS:
                return []
            index: _Index = decode(file.read(min(length, os.fstat(file.fileno()).st_size)), _Index)
    except OSError as error:
        raise DiskFault(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, ProtocolError):
        raise DiskFault(f"{path} is damaged or cut short") from None
    return list(dict.fromkeys(_frozen_path(path, ref.digest) for ref in index.frozen if ref is not None))
