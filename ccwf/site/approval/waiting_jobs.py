"""The jobs that the server has offered to a site and that have not started there, in the folder `waiting/`.

    <bundle's hash>/<id>.json  a job's order
    <bundle's hash>/bundle     the files of the jobs beside it, packed, so that nothing can import them

Anyone who may submit can put files here, so their number and size are bounded.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from ...errors import ConfigError
from ...kit.files import KitDocument, load, store
from ...logs import log
from ...protocol.order import Order
from ...trust.certificates import Signed, Signer
from ..job_records import BUNDLE

WAITING = "waiting"
MAX_WAITING = 1000  # jobs
MAX_WAITING_BYTES = 2 * 2**30  # of their orders and bundles together


class WaitingJob(KitDocument, frozen=True, kw_only=True):
    """A job that the server has offered, and whose signatures the site has checked."""

    order: Signed
    submitter: Signer
    time: float
    """When it was offered."""


class WaitingJobs:
    """The folder `waiting/` of one site. The daemon writes it, and the owner's console reads it."""

    def __init__(self, state: Path) -> None:
        self._folder = state / WAITING

    def ids(self, bundle: str | None = None) -> list[str]:
        """The ids of all waiting jobs, or of those with that bundle."""
        return [entry.name.removesuffix(".json") for entry in self._files(bundle) if entry.name.endswith(".json")]

    def get(self, job: str) -> WaitingJob | None:
        path = self._path_of(job)
        return None if path is None else load(path, WaitingJob, "Remove it: the server will offer the job again.")

    def get_or_discard(self, job: str) -> WaitingJob | None:
        """As `get`, but a damaged file is removed. The server's offer of the job has all that it held."""
        try:
            return self.get(job)
        except ConfigError as error:
            if not isinstance(error.__context__, ValueError | msgspec.DecodeError) or not (path := self._path_of(job)):
                raise
        log.warning("%s was damaged, and is replaced", path, job=job)
        with suppress(OSError):
            path.unlink()
        return None

    def has(self, job: str) -> bool:
        return self._path_of(job) is not None

    def bundle_path(self, bundle: str) -> Path:
        return self._folder / bundle / BUNDLE

    def bytes_used(self) -> int:
        total = 0
        for entry in self._files(None):
            with suppress(OSError):
                total += entry.stat().st_size
        return total

    def put(self, order: Order, job: WaitingJob) -> None:
        store(self._folder / order.bundle / f"{order.job}.json", job)

    def remove(self, job: str) -> bool:
        """Remove the job, and its bundle unless another waits with it. Returns whether the job was here."""
        if (path := self._path_of(job)) is None:
            return False
        with suppress(OSError):
            path.unlink()
        if not self.ids(path.parent.name):
            shutil.rmtree(path.parent, ignore_errors=True)
        return True

    def _path_of(self, job: str) -> Path | None:
        paths = (f"{folder.path}/{job}.json" for folder in _entries(self._folder))
        return next(map(Path, filter(os.path.lexists, paths)), None)

    def _files(self, bundle: str | None) -> Iterator[os.DirEntry[str]]:
        for folder in _entries(self._folder):
            if bundle in (None, folder.name):
                yield from _entries(folder.path)


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """The folder's entries, or none if it has gone. Each offer lists them, and `Path.glob` would be slower."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
