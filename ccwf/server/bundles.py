"""The bundles that admins have uploaded, each under its hash."""

import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..disk import put_in_place, replacing
from ..errors import ConfigError, Error, JobStateError
from ..job.files.stored_bundles import BundleChecker, repacked
from ..logs import log
from ..protocol.requests import PIECE, Upload
from ..storage.expired_files import has_expired
from ..storage.room import space_at

BUNDLES = "bundles"  # the folder, within the server's
ABANDONED = 86400  # seconds after which an upload that led to no job is removed


class Bundles:
    """The server's folder of job bundles. A bundle arrives in pieces, and has its place only once its hash is right.

    An upload must leave the disk's reserve free, by `min_free_mib`, since the server stops if it cannot write.
    """

    def __init__(self, directory: Path, limit: int, min_free_mib: int | None = 0) -> None:
        self._directory = directory
        self.limit = limit
        self._min_free_mib = min_free_mib
        self._checker = BundleChecker()
        self._writing = threading.Lock()  # one kit may upload the same bundle over two connections

    def has(self, digest: str) -> bool:
        """Whether it is here, and whole. So an upload replaces one that is damaged."""
        return self._checker.is_whole(self._directory / digest, digest)

    def size(self, digest: str) -> int:
        """Its bytes, or 0 if it is missing."""
        try:
            return (self._directory / digest).stat().st_size
        except OSError:
            return 0

    def receive(self, uploader: str, upload: Upload) -> int:
        """Take a piece of a bundle, and return how many of its bytes are here.

        A piece that does not follow on from those is ignored, and the uploader goes on from the count. Nothing is left
        of an upload that is refused.
        """
        if upload.size > self.limit:
            raise ConfigError(f"the job is {upload.size / 2**20:.1f} MiB, and the server takes {self.limit >> 20} MiB.")
        partial = self._directory / f"{upload.digest}.{hashlib.sha256(uploader.encode()).hexdigest()[:16]}"
        with self._writing:
            if self.has(upload.digest):
                return upload.size
            try:
                return self._append(partial, upload)
            except (Error, OSError) as error:
                with suppress(OSError):
                    partial.unlink()
                if isinstance(error, Error):
                    raise
                raise Error(f"the server cannot store the job: {error.strerror}.") from None

    def _append(self, partial: Path, upload: Upload) -> int:
        self._directory.mkdir(parents=True, exist_ok=True)
        with partial.open("ab") as file:
            self._require_room(upload.size, file.tell())
            if file.tell() == upload.offset:
                file.write(upload.data)
            if file.tell() < upload.size:
                return file.tell()
        if not self._checker.is_whole(partial, upload.digest):
            raise Error("the uploaded job does not have the hash that was given for it. Submit it again.")
        put_in_place(partial, self._directory / upload.digest)
        return upload.size

    def _require_room(self, size: int, received: int) -> None:
        """The server holds a job's files twice: as the bundle, and unpacked."""
        space = space_at(self._directory)
        if shortage := space.shortage(2 * size - received + space.reserve(self._min_free_mib)):
            raise Error(f"the server cannot store the job: {shortage}. Make room there, as with delete_job.")

    def read(self, digest: str, offset: int = 0, size: int = PIECE, job_directory: Path | None = None) -> bytes:
        """A piece of a bundle. One that is damaged or missing is first mended from the job's folder, if it can be."""
        try:
            if offset == 0 and not self.has(digest):
                self._mend(digest, job_directory)
            with (self._directory / digest).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise Error(f"the server cannot read the job's code in {BUNDLES}/{digest}: {error.strerror}.") from None

    def _mend(self, digest: str, job_directory: Path | None) -> None:
        if job_directory is not None and has_expired(job_directory):
            raise JobStateError("the server has removed the job's code, after its keep_days.")
        if job_directory is None or (data := repacked(job_directory / "code", digest)) is None:
            raise Error(
                f"the job's code in the server's {BUNDLES}/{digest} is damaged or missing. "
                "Restore that file from a backup, or abort the job and submit its folder again."
            )
        with self._writing, replacing(self._directory / digest) as partial:
            partial.write_bytes(data)
        log.warning("%s was damaged or missing, and is mended from %s", self._directory / digest, job_directory)

    def remove(self, digest: str) -> None:
        (self._directory / digest).unlink(missing_ok=True)

    def sweep(self, used: Callable[[str], bool]) -> None:
        """Remove the old uploads that no job uses."""
        for path in self._directory.glob("*"):
            if not used(path.name) and path.stat().st_mtime < time.time() - ABANDONED:
                path.unlink()


def remove_unfinished_uploads(directory: Path) -> None:
    """Free their room, which a starting server may need for its store. An uploader that is still there starts over."""
    for path in directory.glob("*.*"):
        with suppress(OSError):
            path.unlink()
