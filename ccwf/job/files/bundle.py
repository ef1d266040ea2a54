"""A job folder as one string of bytes, which depends on its files' names, contents and executable bits alone.

    "ccwf-bundle", version (1 byte), number of files (4)
    for each file, sorted by name: executable (1), length of the name (2), size (8), name in UTF-8, contents

Numbers are big-endian. Unlike tar or zip, the format cannot express a link or a device, and nothing in it expands.
"""

import hashlib
import io
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import ConfigError, Error, escaped, too_new
from .folder import KEEP_OUT, MAX_BYTES, MAX_NAME_BYTES, MAX_PATHS, Selection, choose_files, path_faults, unreadable
from .private_files import holds_key

_MAGIC = b"ccwf-bundle"
_VERSION = 1
_HEADER = struct.Struct(">11sBI")
_ENTRY = struct.Struct(">?HQ")
_MAX_OVERHEAD = _HEADER.size + MAX_PATHS * (_ENTRY.size + MAX_NAME_BYTES)


@dataclass(frozen=True)
class Bundle:
    """A packed job folder, and the SHA-256 by which its order names it."""

    data: bytes = field(repr=False)
    digest: str


def make_bundle(folder: Path) -> Bundle:
    return bundle_of(choose_files(folder))


def bundle_of(selection: Selection) -> Bundle:
    """Pack the selected files. A link within the folder is stored as the file that it points to.

    Raises a ConfigError that lists what cannot go in, such as a private key.
    """
    if selection.faults:
        raise ConfigError(*map(escaped, selection.faults))
    keys = []

    def searched() -> Iterator[tuple[str, bool, bytes]]:
        for name, executable, contents in read_files(selection.folder, selection.files):
            if holds_key(name, contents):
                keys.append(f"{selection.folder / name}: it holds a private key, which never travels. {KEEP_OUT}")
            yield name, executable, contents

    bundle = pack(searched())
    if keys:
        raise ConfigError(*map(escaped, keys))
    return bundle


def read_files(folder: Path, files: Mapping[str, os.stat_result]) -> Iterator[tuple[str, bool, bytes]]:
    """The files as `pack` takes them."""
    for name, status in sorted(files.items()):
        try:
            with (folder / name).open("rb") as file:
                contents = file.read(status.st_size + 1)
        except OSError as error:
            raise unreadable(error, folder) from None
        if len(contents) != status.st_size:
            raise ConfigError(escaped(f"{folder / name}: it changed while it was being read. Try again."))
        yield name, bool(status.st_mode & stat.S_IXUSR), contents


def pack(files: Iterable[tuple[str, bool, bytes]]) -> Bundle:
    """Pack files that come sorted by name. Each is its name, whether it is executable, and its contents."""
    out = io.BytesIO()
    count = 0
    out.seek(_HEADER.size)
    for name, executable, contents in files:
        out.writelines((_ENTRY.pack(executable, len(name.encode()), len(contents)), name.encode(), contents))
        count += 1
    out.seek(0)
    out.write(_HEADER.pack(_MAGIC, _VERSION, count))
    data = out.getvalue()
    return Bundle(data, hashlib.sha256(data).hexdigest())


def extract_bundle(data: bytes, target: Path) -> None:
    """Unpack into `target`, which must be new or empty. The whole bundle is checked before anything is written."""
    files = _parse(data)
    try:
        target.mkdir(parents=True, exist_ok=True)
        if any(target.iterdir()):  # a link in it could lead outside
            raise Error(f"cannot unpack the job into {target}: it is not empty")
        for name, executable, contents in files:
            path = target / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o755 if executable else 0o644, exist_ok=False)
            path.write_bytes(contents)
    except OSError as error:
        raise Error(f"cannot unpack the job into {target}: {error}") from None
    except UnicodeEncodeError:
        raise Error("this locale cannot spell a file name of the job. Run Python with PYTHONUTF8=1") from None


def files_of(data: bytes) -> dict[str, tuple[bool, memoryview]]:
    """Whether each file of a bundle is executable, and its contents, by name."""
    return {name: (executable, contents) for name, executable, contents in _parse(data)}


def _parse(data: bytes) -> list[tuple[str, bool, memoryview]]:
    view = memoryview(data)
    files = []
    offset = _HEADER.size
    try:
        magic, version, count = _HEADER.unpack_from(view)
        if magic != _MAGIC:
            raise Error("this is not a job bundle")
        if version != _VERSION:
            raise Error(too_new("the job bundle", version, _VERSION))
        if count > MAX_PATHS or len(data) > MAX_BYTES + _MAX_OVERHEAD:
            raise Error(f"the job bundle holds more than {MAX_PATHS:,} files or {MAX_BYTES >> 20} MiB")
        for _ in range(count):
            executable, length, size = _ENTRY.unpack_from(view, offset)
            start = offset + _ENTRY.size + length
            files.append((str(view[start - length : start], "utf-8"), executable, view[start : start + size]))
            offset = start + size
    except (struct.error, UnicodeDecodeError, OverflowError):
        raise Error("the job bundle is damaged") from None
    if offset != len(data):
        raise Error("the job bundle is damaged")
    if fault := next(path_faults(name for name, _, _ in files), None):
        raise Error(f"the job bundle is refused: {fault}")
    return files
