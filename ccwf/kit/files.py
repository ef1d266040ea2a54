"""The files of kits and of ca/: versioned JSON, written whole or not at all, and readable by their owner only."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec

from ..disk import replacing
from ..errors import ConfigError

FORMAT = 1
LOCK = "lock"


class KitDocument(msgspec.Struct, frozen=True, kw_only=True):
    """The base of every JSON file that `load` and `store` handle. `format` lets a release refuse a newer file."""

    format: int = FORMAT
    newest_format: ClassVar[int] = FORMAT
    """The highest that this release reads."""


S = TypeVar("S", bound=KitDocument)


def load(path: Path, kind: type[S], remedy: str) -> S:
    """Read a document. A fault is raised as a ConfigError that ends in `remedy`."""
    with reading(path, remedy):
        data = path.read_bytes().decode()  # msgspec would skip a garbled key, and so give its field the default
        if (version := msgspec.json.decode(data, type=KitDocument).format) > kind.newest_format:
            raise ConfigError(
                f"{path} has format {version}, and this release reads up to {kind.newest_format}. Upgrade ccwf."
            )
        return msgspec.json.decode(data, type=kind)


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Turn a failure to read or to parse `path` into a ConfigError that ends in `remedy`."""
    try:
        yield
    except OSError as error:
        advice = "Run as the user who owns it." if isinstance(error, PermissionError) else remedy
        raise ConfigError(f"cannot read {path}: {error.strerror}. {advice}") from None
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        raise ConfigError(f"{path} is damaged. {remedy}") from None


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return what changes whenever the file is written, replaced or removed."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def store(path: Path, content: KitDocument) -> bool:
    """Write a document as indented JSON, and return whether the file changed."""
    return write(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def write(path: Path, data: bytes) -> bool:
    """Replace the file atomically, unless it already holds `data`. Returns whether it changed."""
    with suppress(OSError):
        if path.read_bytes() == data:
            return False
    with _writing(path), replacing(path, mode=0o600) as partial:
        partial.write_bytes(data)
    return True


@contextmanager
def locked(folder: Path, complaint: str) -> Iterator[None]:
    """Hold the folder's lock, or raise `complaint` as a ConfigError if another process has it.

    The kernel holds the lock, so it ends with the process. The lock file stays, and shows only that the lock was once
    held.
    """
    with _writing(folder / LOCK):
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(complaint) from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Create the missing parents of `path`, for their owner only, and turn an OSError into a ConfigError."""
    try:
        missing = [folder for folder in path.parents if not folder.exists()]
        for folder in reversed(missing):
            folder.mkdir(0o700, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None
