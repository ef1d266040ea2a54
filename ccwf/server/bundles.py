"""The bundles that admins have uploaded, each under its hash."""

import hashlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..disk import put_in_place
from ..errors import ConfigError, Error
from ..protocol.requests import PIECE, Upload

ABANDONED = 86400  # seconds after which an upload that led to no job is removed


class Bundles:
    """The server's folder of job bundles. A bundle arrives in pieces, and has its place only once its hash is right."""

    def __init__(self, directory: Path, limit: int) -> None:
        self._directory = directory
        self.limit = limit
        self._writing = threading.Lock()  # one kit may upload the same bundle over two connections

    def has(self, digest: str) -> bool:
        return (self._directory / digest).is_file()

    def receive(self, uploader: str, upload: Upload) -> int:
        """Take a piece of a bundle, and return how many of its bytes are here.

        A piece that does not follow on from those is ignored, and the uploader goes on from the count.
        """
        if upload.size > self.limit:
            raise ConfigError(f"the job is {upload.size / 2**20:.1f} MiB, and the server takes {self.limit >> 20} MiB.")
        with self._writing:
            return self._append(uploader, upload)

    def _append(self, uploader: str, upload: Upload) -> int:
        if self.has(upload.digest):
            return upload.size
        partial = self._directory / f"{upload.digest}.{hashlib.sha256(uploader.encode()).hexdigest()[:16]}"
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with partial.open("a+b") as file:
                if file.tell() == upload.offset:
                    file.write(upload.data)
                if file.tell() < upload.size:
                    return file.tell()
                file.seek(0)
                whole = hashlib.file_digest(file, "sha256").hexdigest() == upload.digest
            if not whole:
                partial.unlink()
                raise Error("the uploaded job does not have the hash that was given for it. Submit it again.")
            put_in_place(partial, self._directory / upload.digest)
        except OSError as error:
            raise Error(f"the server cannot store the job: {error.strerror}.") from None
        return upload.size

    def read(self, digest: str, offset: int = 0, size: int = PIECE) -> bytes:
        try:
            with (self._directory / digest).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise Error(f"the server cannot read the job's bundle: {error.strerror}") from None

    def remove(self, digest: str) -> None:
        (self._directory / digest).unlink(missing_ok=True)

    def sweep(self, used: Callable[[str], bool]) -> None:
        """Remove the old uploads, whole or partial, that no job uses."""
        for path in self._directory.glob("*"):
            if not used(path.name) and path.stat().st_mtime < time.time() - ABANDONED:
                path.unlink()
