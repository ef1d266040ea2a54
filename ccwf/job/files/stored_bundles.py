"""Telling whether a stored bundle is whole, and making it again from the folder that it was unpacked into."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ...errors import Error
from .bundle import pack, read_files
from .folder import MAX_BYTES

_REMEMBERED = 1024  # files


class BundleChecker:
    """A checker of files against their hashes. It reads a file once until that changes, since it may be large."""

    def __init__(self) -> None:
        self._whole: dict[str, tuple[int, int, int]] = {}  # by hash: the file's inode, size and time

    def is_whole(self, path: Path, digest: str) -> bool:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
                if self._whole.get(digest) == stamp:
                    return True
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    return False
        except OSError:
            return False
        if len(self._whole) >= _REMEMBERED:
            self._whole.clear()
        self._whole[digest] = stamp
        return True


def repacked(code: Path, digest: str) -> bytes | None:
    """The bundle with that hash from its unpacked files, or None if they are gone or the job has written there."""
    with suppress(OSError, Error, RecursionError, UnicodeError):
        paths = (path for path in code.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
        files = {path.relative_to(code).as_posix(): path.stat() for path in paths}
        if sum(status.st_size for status in files.values()) <= MAX_BYTES:
            bundle = pack(read_files(code, files))
            if bundle.digest == digest:
                return bundle.data
    return None
